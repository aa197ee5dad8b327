"""Rows held in memory, as views of the user's own arrays."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from pymc_tall.rows.gather import gather

T = TypeVar("T")

_MOST_THREADS = 8  # beyond this, memory bandwidth and the GIL are the limit


class Chunk(NamedTuple):
    """Some rows of each array, and their positions in the whole."""

    positions: range | np.ndarray
    arrays: list[np.ndarray]


class MemoryRows:
    """Arrays that share their first axis. They are never copied whole, and never written."""

    def __init__(self, arrays: Sequence[np.ndarray], n: int, chunk_size: int) -> None:
        self.arrays = list(arrays)
        self.n = n
        self.chunk_size = chunk_size

    def take(self, positions: np.ndarray) -> Chunk:
        """Fetch the rows at ``positions``."""
        # ``take`` is thrice as quick as an index, but would first copy an array of another layout.
        parts = (
            a.take(positions, 0) if a.flags.c_contiguous else a[positions] for a in self.arrays
        )
        return Chunk(positions, list(parts))

    def sample(self, count: int, rng: np.random.Generator) -> Chunk:
        """Draw rows uniformly, with replacement."""
        positions = rng.integers(self.n, size=count)
        return Chunk(positions, [gather(array, positions) for array in self.arrays])

    def map(self, function: Callable[[Chunk], T]) -> Iterator[T]:
        """Make one pass. Results come in row order, so sums do not depend on the threads."""

        def visit(start: int) -> T:
            stop = min(start + self.chunk_size, self.n)
            with np.errstate(all="ignore"):  # callers look for non-finite results themselves
                return function(Chunk(range(start, stop), [a[start:stop] for a in self.arrays]))

        starts = range(0, self.n, self.chunk_size)
        if len(starts) < 4:
            yield from map(visit, starts)
            return
        # A pool for each pass: no thread is alive when PyMC forks.
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
            yield from pool.map(visit, starts)
