"""Browsers, with onnxruntime-web."""
