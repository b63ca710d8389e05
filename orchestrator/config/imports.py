"""Keeping `transformers` from importing packages that training does not use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

NOT_FOR_TRAINING = ("scipy", "sklearn", "torchao", "torchaudio", "librosa")
"""`transformers` imports these wherever they are installed, which takes up to seconds each."""


@contextmanager
def without_unused_packages() -> Iterator[None]:
    """Inside the block, those that are not imported yet seem not to be installed."""
    names = [name for name in NOT_FOR_TRAINING if name not in sys.modules]
    sys.modules.update(dict.fromkeys(names))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
