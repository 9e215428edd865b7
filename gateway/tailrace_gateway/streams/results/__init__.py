"""Stored streams, as the `results` topic holds them."""
