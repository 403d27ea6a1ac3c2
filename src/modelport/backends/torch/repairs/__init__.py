"""Ways to export what the stock exporters cannot. Each works on a copy, and faces the same gate."""
