"""Trims the log behind what is still needed. `plan` finds what that is, and `trimmer` does the rest."""
