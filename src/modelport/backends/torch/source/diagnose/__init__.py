"""Look inside a PyTorch model: its branches, its rounding noise, and where an artifact leaves it."""
