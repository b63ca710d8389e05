"""This module stops `transformers` from importing packages that most runs do not use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

UNUSED_PACKAGES = ("scipy", "sklearn", "torchao", "torchaudio", "librosa")
"""`transformers` imports these whenever they are installed, and each can take seconds."""


@contextmanager
def without_unused_packages() -> Iterator[None]:
    """Makes the unused packages look uninstalled inside the block, unless already imported."""
    names = [name for name in UNUSED_PACKAGES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(names))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
