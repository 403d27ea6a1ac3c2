"""All that `load`, `predict` and `serve` need. It imports nothing else of modelport's, so it can be deployed alone."""
