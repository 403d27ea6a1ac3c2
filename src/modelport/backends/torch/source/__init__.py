"""A PyTorch model as the source."""
