"""Matching a message against known pictures, for re-identification and identity."""
