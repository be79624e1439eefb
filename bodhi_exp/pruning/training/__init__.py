"""Training the Dynamic Threshold Predictor (DTP): its teacher, its oracle and its student."""
