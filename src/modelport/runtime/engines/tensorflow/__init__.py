"""SavedModels, TF-TRT and LiteRT."""
