"""Shared foundations. Imports nothing else of ours."""
