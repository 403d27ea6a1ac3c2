"""Each operator again in standard operators, which a runtime without the library runs in its place."""
