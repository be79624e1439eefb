"""Tests of observed noise against a declared reference."""
