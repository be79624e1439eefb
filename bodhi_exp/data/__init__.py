"""Readers of users' images, annotations and feature arrays."""
