"""Many models in one run, on this machine or on a Ray cluster."""
