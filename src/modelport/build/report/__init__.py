"""A Report as a terminal table or an HTML page."""
