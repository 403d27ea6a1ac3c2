"""The bundle's format: its manifest, archives, checksums and golden vectors."""
