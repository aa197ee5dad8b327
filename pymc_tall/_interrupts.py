"""Let Ctrl-C arrive as a ``KeyboardInterrupt``, which is what makes PyMC keep the draws.

numba runs Python code as it converts a kernel's arguments and results. An interrupt that is raised
there comes out as a ``SystemError``, or not at all.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Handler:
    def __init__(self, wait: bool) -> None:
        self.wait, self.presses = wait, 0

    def __call__(self, *_: object) -> None:
        self.presses += 1
        if self.presses > self.wait:
            raise KeyboardInterrupt


@contextmanager
def interruptible(wait: bool) -> Iterator[None]:
    """Raise for a Ctrl-C in the block. With ``wait``, the first one lets the block finish."""
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, handler := _Handler(wait))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if handler.presses:
            raise KeyboardInterrupt from None


def was_interrupted() -> bool:
    """Say whether Ctrl-C has been pressed in such a block. An error may be all that is left of it."""
    return isinstance(handler := signal.getsignal(signal.SIGINT), _Handler) and handler.presses > 0
