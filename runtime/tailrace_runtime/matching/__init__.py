"""Finds what RE2 would find, in text that arrives in pieces, and says how much of it must wait."""
