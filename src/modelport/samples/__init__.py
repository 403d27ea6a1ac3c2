"""Read a user's samples and work out the signature that they imply."""
