"""Noise, correct and deliberately faulty."""
