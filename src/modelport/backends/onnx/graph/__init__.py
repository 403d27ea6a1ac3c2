"""Read, write and query an ONNX graph."""
