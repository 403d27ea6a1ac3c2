"""Open an artifact and call it."""
