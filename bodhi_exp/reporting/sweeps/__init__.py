"""A sweep's summary: its statistics, figures and tables."""
