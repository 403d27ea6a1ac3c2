"""Study the source model: its signature, its probes, and its answers to them and to the samples."""
