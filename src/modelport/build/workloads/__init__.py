"""How a model is called: singly, as a stream, in parts, or to generate. That decides its checks and its timing."""
