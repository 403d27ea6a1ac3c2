"""Open a user's model, whatever framework it is in."""
