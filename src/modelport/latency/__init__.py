"""Device profiles: time kernels on a device, and predict a model's latency from them."""
