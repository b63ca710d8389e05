"""This module lets a command remove its temporary files when a signal ends it."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def exiting_cleanly() -> Iterator[None]:
    """On SIGTERM or SIGHUP, unwinds the block and then exits with 128 + the signal's number.

    A signal that the program handles itself, or ignores as under `nohup`, is left as it is.
    """
    received: list[int] = []
    pid = os.getpid()

    def interrupt(number: int, _frame: object) -> None:
        if os.getpid() != pid:  # A forked child inherits this handler, and has nothing to remove.
            os._exit(128 + number)
        received.append(number)
        if received != [signal.SIGHUP] * 2:  # A closed terminal and its shell each send one.
            raise KeyboardInterrupt  # In a call to Ray, a SystemExit would become exit status 1.

    is_main = threading.current_thread() is threading.main_thread()  # signal() requires this.
    candidates = (signal.SIGTERM, signal.SIGHUP) if is_main else ()
    numbers = [number for number in candidates if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if received:
            sys.exit(128 + received[0])
