"""Progress on standard error."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import track


@contextmanager
def _console(show: bool) -> Iterator[Console]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", 'install "ipywidgets"')  # then it just does not show
        yield Console(stderr=True, quiet=not show)


@contextmanager
def spinner(name: str, show: bool = True) -> Iterator[Callable[[str], None]]:
    """Show a spinner, and yield the function that names the current stage beside it."""
    with _console(show) as console, console.status(f"{name}: reading the model") as status:
        yield lambda stage: status.update(f"{name}: {stage}")


def tracked(items: Iterable, title: str, show: bool = True, total: int | None = None) -> Iterator:
    """Yield ``items`` under a progress bar."""
    with _console(show) as console:
        yield from track(items, title, total, console=console, disable=not show)
