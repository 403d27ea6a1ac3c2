"""The cached form of a generating entry: a second graph on the same weights, which writes its KV cache in place."""
