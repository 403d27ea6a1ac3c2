"""A loaded model: `load`, and the entries, streams and generator that it gives."""
