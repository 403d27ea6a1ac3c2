"""Decode audio and image files."""
