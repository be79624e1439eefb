"""Image encoders that give layer-wise features."""
