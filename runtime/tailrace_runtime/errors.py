"""Errors that are the user's to fix."""


class UserError(Exception):
    """An error that is printed as one sentence, without a traceback."""
