"""What is made of an exported program: a copy in half precision, and a compiled package."""
