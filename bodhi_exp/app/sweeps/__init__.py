"""Sweeps: the parent run of any sweeper, and the default sweeper, which checks a grid before it runs."""
