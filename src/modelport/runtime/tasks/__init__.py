"""Turn text, images and audio into a model's inputs, and its outputs into answers."""
