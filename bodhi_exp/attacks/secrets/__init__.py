"""Asking the server's own decoder about a message, for the read-out attack."""
