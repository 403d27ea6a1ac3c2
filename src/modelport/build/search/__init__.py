"""The policy: which candidate is built, timed or verified next, and which are kept."""
