"""Checking observed noise against its declaration: the checks, the verdict and the statistics of the groups."""
