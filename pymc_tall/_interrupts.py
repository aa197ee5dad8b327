"""Let Ctrl-C arrive as a ``KeyboardInterrupt``, which is what makes PyMC keep the draws.

numba runs Python code as it converts a kernel's arguments and results. An interrupt that is raised
there comes out as a ``SystemError``, or not at all.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def interruptible(wait: bool) -> Iterator[None]:
    """Raise for a Ctrl-C in the block. With ``wait``, the first one lets the block finish."""
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    presses = 0

    def handle(*_: object) -> None:
        nonlocal presses
        presses += 1
        if presses > wait:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if presses:
            raise KeyboardInterrupt from None
