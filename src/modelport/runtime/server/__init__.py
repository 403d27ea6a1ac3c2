"""`modelport serve`: a bundle behind HTTP."""
