"""One folder for each framework or runtime. Its backend.py declares what it has."""
