"""The errors and the warning that users can catch."""

import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any


class NotTallError(ValueError):
    """The model is not a base plus a sum over rows, or is past a size limit.

    The message names the operation or variable at fault and says what to use instead.
    """


class BadDataError(ValueError):
    """A row cannot be used: it holds a NaN, a value outside the support or a bad index.

    The message names the variable and the row, counted from 0.
    """


class TallWarning(UserWarning):
    """Sampling goes on, but it will be slow or the result needs a second look."""


def import_dask(feature: str) -> Any:
    """Return Dask, or say how to get it."""
    try:
        return import_module("dask")
    except ImportError as error:
        raise ImportError(f'{feature} needs Dask: pip install "pymc_tall[dask]"') from error


_RECORD: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


@contextmanager
def recording() -> Iterator[list[str]]:
    """Collect our warnings, whatever the user's filters do with them."""
    said: list[str] = []
    token = _RECORD.set(said)
    try:
        yield said
    finally:
        _RECORD.reset(token)


def warn(message: str) -> None:
    """Issue a ``TallWarning`` that points at the user's own line."""
    if (said := _RECORD.get()) is not None:
        said.append(message)
    ours = tuple(f"{sys.modules[name].__path__[0]}{os.sep}" for name in ("pymc_tall", "pymc"))
    files = (frame.filename for frame in reversed(traceback.extract_stack()))
    level = max(k for k, name in enumerate(files, start=1) if name.startswith(ours)) + 1
    warnings.warn(message, TallWarning, stacklevel=level)
