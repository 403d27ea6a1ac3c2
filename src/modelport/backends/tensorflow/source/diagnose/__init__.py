"""Look inside a TensorFlow model: its state, its rounding noise, and where an artifact leaves it."""
