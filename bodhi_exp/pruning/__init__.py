"""Choosing which visual tokens leave the device."""
