"""Exact tests on the residual, observed - clean, which is the noise itself."""
