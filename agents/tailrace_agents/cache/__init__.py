"""Tells gateways what an engine holds in its prefix cache, and how much it has yet to read."""
