"""Read a user's sample files."""
