"""The folder that modelport hands over: write it, check it, load it."""
