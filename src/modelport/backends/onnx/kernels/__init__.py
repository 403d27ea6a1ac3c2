"""modelport's own operators for ONNX Runtime: the passes that write them. Their C++ is in `native/`."""
