"""Let PyMC's worker processes call a function in the process that built the step.

A Dask client, its thread pools and open files survive neither a fork nor a pickle. So workers never
touch Dask: they ask their parent for a pass, through a pipe that only its children can open.
"""

import os
import secrets
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener
from typing import Any

import cloudpickle

_MOST_WAITING = 64  # every chain may ask at once, and is served in turn


class Relay:
    """Calls ``function`` in this process, from any copy of itself, for as long as it lives."""

    def __init__(self, function: Callable) -> None:
        self._function: Callable | None = function
        self._owner, self._key = os.getpid(), secrets.token_bytes()
        listener = Listener(authkey=self._key, backlog=_MOST_WAITING)
        self._address = listener.address
        threading.Thread(target=_serve, args=(listener, function), daemon=True).start()
        weakref.finalize(self, _stop, self._owner, self._address, self._key).atexit = False

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_function": None}

    def __call__(self, *args: Any) -> Any:
        if self._function and os.getpid() == self._owner:
            return self._function(*args)
        with Client(self._address, authkey=self._key) as connection:
            connection.send_bytes(cloudpickle.dumps(args))
            result = connection.recv()
        if isinstance(result, Exception):
            raise result
        return result


def _serve(listener: Listener, function: Callable) -> None:
    with listener:
        while True:
            # A worker may be gone by the time that its answer is ready.
            with suppress(OSError, EOFError, AuthenticationError), listener.accept() as connection:
                if (args := connection.recv()) is None:
                    return
                try:
                    result = function(*args)
                except Exception as error:
                    result = error
                connection.send_bytes(cloudpickle.dumps(result))
                del args, result


def _stop(owner: int, address: Any, key: bytes) -> None:
    def ask() -> None:
        with suppress(OSError, EOFError), Client(address, authkey=key) as connection:
            connection.send(None)

    if os.getpid() == owner:  # in a thread, since the collector may be running in the server's own
        threading.Thread(target=ask, daemon=True).start()
