"""The cached form of an entry that generates: a second graph, with the same weights, that writes its cache in place."""
