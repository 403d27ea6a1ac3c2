"""Exact rewrites of an ONNX graph."""
