"""Build, time and verify the candidates that the search chooses."""
