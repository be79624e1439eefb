"""Choosing which visual tokens leave the device, and training the predictor that chooses."""
