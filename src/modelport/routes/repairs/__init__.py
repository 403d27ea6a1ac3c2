"""Ways to export what the stock exporters cannot. Each works on a copy, and its result is verified like any other."""
