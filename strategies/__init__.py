"""This package splits an unmodified `transformers` model over GPUs. Start reading at `compose`.

The names that it exports need only the standard library.
"""

from strategies import released
from strategies.errors import UserError
from strategies.layout import Layout

__all__ = ["IGNORE_INDEX", "Layout", "UserError"]

IGNORE_INDEX = -100  # A token with this label is left out of the loss.

released.install()
