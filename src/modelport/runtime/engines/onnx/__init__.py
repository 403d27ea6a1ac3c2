"""ONNX Runtime, with modelport's kernels."""
