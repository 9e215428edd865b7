"""Selects requests from the log, summarises them, and writes the results out."""
