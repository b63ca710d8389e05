"""The fast paths that have failed in this process. Later plans do not try them again."""

from strategies.kernels.options import FastPath

FAILURES: dict[FastPath, str] = {}
"""Holds the reason for each."""


def describe(error: Exception) -> str:
    """Returns the cause on one line. torch.compile wraps it in an error of its own."""
    error = getattr(error, "inner_exception", None) or error
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"it raised {type(error).__name__}: {first_line[:300]}"
