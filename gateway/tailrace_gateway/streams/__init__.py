"""Starts, follows and cancels streams."""
