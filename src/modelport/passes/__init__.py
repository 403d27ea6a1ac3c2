"""Artifact to artifact: graph rewrites and quantisers."""
