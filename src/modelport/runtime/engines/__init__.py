"""A runner for each format, in a folder for each library."""
