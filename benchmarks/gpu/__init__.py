"""Checks CUDA against the CPU, and measures speed, on random models of the real sizes.

See docs/reference/running.md.
"""
