"""This module defines the error that any package raises for a request that cannot work."""


class UserError(Exception):
    """This error names a mistake in the user's request and its remedy. It needs no traceback."""
