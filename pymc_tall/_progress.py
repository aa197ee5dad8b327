"""Progress on standard error."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import track


@contextmanager
def _console() -> Iterator[Console]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", 'install "ipywidgets"')  # then it just does not show
        yield Console(stderr=True)


@contextmanager
def spinner(name: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner, and yield the function that names the current stage beside it."""
    with _console() as console, console.status(f"{name}: reading the model") as status:
        yield lambda stage: status.update(f"{name}: {stage}")


def with_bar(results: Iterable, total: int, title: str) -> list:
    """Collect ``results`` under a progress bar."""
    with _console() as console:
        return list(track(results, title, total, console=console))
