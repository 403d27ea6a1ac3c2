"""Probes, gates, and locating a divergence."""
