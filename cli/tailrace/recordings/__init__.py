"""Streams saved from the log, and played again."""
