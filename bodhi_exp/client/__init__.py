"""The client's pipeline from an image to a message, and the measurement of the accuracy that remains."""
