"""What a run needs of the machine: workers, the cache, work folders, timing and environments."""
