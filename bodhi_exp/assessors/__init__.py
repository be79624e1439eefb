"""Figures and p-values for observed noise: EMPA, which compares Gaussian mixtures, and the baselines."""
