"""The routes from a PyTorch model."""
