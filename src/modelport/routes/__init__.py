"""Conversions from a source, or from an artifact of another format."""
