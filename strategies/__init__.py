"""Ways to split an unmodified `transformers` model over GPUs. Start reading at `compose`.

What is exported here needs only the standard library.
"""

from strategies.errors import UserError
from strategies.layout import Layout

__all__ = ["IGNORED", "Layout", "UserError"]

IGNORED = -100
"""The label of a token that is no target."""
