"""A run's workers, and the tasks that open a source or an artifact in them."""
