"""Operators that ONNX or its exporters lack, written with ones that they have. Each file holds one family."""
