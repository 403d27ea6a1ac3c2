"""`modelport tune`: choose a bundle's default artifact again, on the machine that will serve it."""
