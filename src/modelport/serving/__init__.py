"""Lay a bundle out as an inference server expects it."""
