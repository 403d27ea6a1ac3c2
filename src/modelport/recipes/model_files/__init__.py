"""The recipes' model files. Workers import them by path, so none may share a name with a package that it needs."""
