"""Statistics of the source's outputs, and the decisions that a user takes from them."""
