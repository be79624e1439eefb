"""Finding the sensitive parts of an image, and blanking them before the encoder."""
