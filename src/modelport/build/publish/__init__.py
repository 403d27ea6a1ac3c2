"""Write the chosen artifacts and the report as a bundle, and check it as its user will load it."""
