"""From a source model to a verified bundle. It names no backend."""
