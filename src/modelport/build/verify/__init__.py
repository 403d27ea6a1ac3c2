"""Hold an artifact to the exact gate or the lossy gate."""
