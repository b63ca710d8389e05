"""The fast paths that have failed in this process. Later plans do not try them again."""

import torch

from strategies.kernels.options import FastPath

FAILURES: dict[FastPath, str] = {}
"""Holds the reason for each."""


def describe(error: Exception) -> str:
    """Returns why a fast path failed, on one line. Raises the cause if no fallback would help."""
    # torch.compile wraps the cause in an error of its own.
    error = getattr(error, "inner_exception", None) or error
    if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
        raise error
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"it raised {type(error).__name__}: {first_line[:300]}"
