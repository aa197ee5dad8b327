"""Progress on standard error. It shows only in a terminal or a notebook."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console


@contextmanager
def spinner(name: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner, and yield the function that names the current stage beside it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", 'install "ipywidgets"')  # then it just does not show
        with Console(stderr=True).status(f"{name}: reading the model") as status:
            yield lambda stage: status.update(f"{name}: {stage}")
