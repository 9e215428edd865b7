"""Decides which choices run in the back end, and when."""
