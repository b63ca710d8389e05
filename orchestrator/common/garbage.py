"""This module keeps Python's garbage collector from visiting the objects of imported modules."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def only_new_objects_collected() -> Iterator[None]:
    """Makes collections inside the block skip the objects that exist now.

    Once torch is imported, a full collection takes a quarter of a second. A program that has
    called `gc.freeze` itself is left alone, as the block's end would undo that call.
    """
    if gc.get_freeze_count():
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
