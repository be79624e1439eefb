"""Partitions of each layer into sensitive and other vectors."""
