"""The cache, timing, and outputs that appear whole or not at all."""
