"""A sensitivity score for every feature vector."""
