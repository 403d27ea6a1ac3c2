"""Turn text, pictures and sound into a model's inputs, and its outputs into answers."""
