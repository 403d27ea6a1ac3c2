"""Find a source's task, and check its steps against the source's own processor."""
