"""Conversions between bytes, text, JSON values and records."""
