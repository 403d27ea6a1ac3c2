"""`modelport package`: lay a bundle out for Triton, for the web, or as a folder that runs by itself."""
