"""Signatures, tensors, tolerances and errors: the plain data that every layer shares."""
