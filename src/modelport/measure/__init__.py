"""Interleaved timing and memory."""
