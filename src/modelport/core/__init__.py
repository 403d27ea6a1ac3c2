"""Plain data and arithmetic shared by every layer. No framework is imported here."""
