"""Find a source's task, and check its preprocessing against the source's own processor."""
