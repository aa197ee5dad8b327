"""Hand set-up's results to spawned workers through one file that they all map into memory."""

import mmap
import os
import pickle
import subprocess
import sys
import tempfile
import weakref
from typing import Any

import cloudpickle

_ALIGNMENT = 64  # a cache line, which vector instructions like
# A process that is killed cleans up nothing. This one removes the file when told to, or orphaned.
_JANITOR = """
import os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.stdin.readline()
os.remove(sys.argv[1])
"""


class Handover:
    """Pickles as a path, and unpickles as the object. The file lasts as long as this does."""

    def __init__(self, contents: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        payload = cloudpickle.dumps(contents, protocol=5, buffer_callback=buffers.append)
        descriptor, self._path = tempfile.mkstemp(prefix="pymc_tall_")
        janitor = subprocess.Popen(
            [sys.executable, "-ISc", _JANITOR, self._path],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        weakref.finalize(self, _remove, janitor, os.getpid())
        self._spans = []
        with open(descriptor, "wb") as file:
            for part in [memoryview(payload), *(buffer.raw() for buffer in buffers)]:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                self._spans.append((file.tell(), file.tell() + part.nbytes))
                file.write(part)

    def __reduce__(self) -> tuple:
        return _load, (self._path, self._spans)


def _load(path: str, spans: list[tuple[int, int]]) -> Any:
    if not os.path.exists(path):
        raise ValueError("A pickled step lasts only as long as the original. Build a new one.")
    with open(path, "rb") as file:
        # Copy on write: read-only arrays would make numba compile every kernel again.
        whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    payload, *buffers = (whole[start:stop] for start, stop in spans)
    return pickle.loads(payload, buffers=buffers)


def _remove(janitor: subprocess.Popen, owner: int) -> None:
    if os.getpid() == owner:
        janitor.communicate(b"\n")
