"""TensorRT plans and TF-TRT, on an NVIDIA GPU."""
