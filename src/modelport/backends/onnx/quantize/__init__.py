"""Lossy rewrites of an ONNX graph."""
