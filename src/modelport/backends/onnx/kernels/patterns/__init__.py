"""Rules that find in a graph what the kernels can take over."""
