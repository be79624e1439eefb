"""Figures and p-values for observed noise: EMPA, and the paper's baselines."""
