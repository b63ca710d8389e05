"""This module records the fast paths that failed in this process, so none is tried again."""

import torch

from strategies.kernels.options import FastPath

FAILURES: dict[FastPath, str] = {}  # This maps each failed fast path to the reason.


def describe(error: Exception) -> str:
    """Returns why a fast path failed, on one line. Re-raises errors that no fallback can fix."""
    # torch.compile wraps the cause in another exception.
    error = getattr(error, "inner_exception", None) or error
    if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
        raise error
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"it raised {type(error).__name__}: {first_line[:300]}"
