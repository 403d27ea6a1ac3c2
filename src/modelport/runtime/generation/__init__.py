"""Generate tokens one after another, with NumPy alone. Language models and encoder-decoder models share the loop."""
