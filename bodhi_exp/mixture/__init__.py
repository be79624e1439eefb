"""Gaussian mixtures, fitted many at a time by expectation-maximisation (EM)."""
