"""Training the Dynamic Threshold Predictor (DTP), the student, on targets from a teacher and an oracle."""
