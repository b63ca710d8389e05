"""The error that every layer raises for a request that cannot work."""


class UserError(Exception):
    """The request is wrong. The message names the cause and the remedy, and needs no traceback."""
