"""Errors that are the user's to fix."""


class UserError(Exception):
    """Printed as one sentence, without a traceback."""
