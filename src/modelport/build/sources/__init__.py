"""What every source offers, and how one is found and opened."""
