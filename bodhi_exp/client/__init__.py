"""What a client sends: the one pipeline, its stages, its message, and the evaluator of what remains useful."""
