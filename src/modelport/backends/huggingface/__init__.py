"""Hugging Face models, which are opened as PyTorch ones."""
