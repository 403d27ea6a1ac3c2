"""Run tasks in worker processes, and cache what they build."""
