"""ExecuTorch programs, for phones."""
