"""Rows held in memory, as views of the user's own arrays."""

import operator
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import Any

import numpy as np

from pymc_tall.rows.gather import gather
from pymc_tall.rows.source import Chunk, Weights
from pymc_tall.rows.weighted import WeightedRows

_MOST_THREADS = 8  # beyond this, memory bandwidth and the GIL are the limit


class MemoryRows:
    """Implements ``Rows``. As one block of a larger table, its rows are numbered from ``first``."""

    refills = 0

    def __init__(
        self, arrays: Sequence[np.ndarray], n: int, chunk_size: int, first: int | None = None
    ) -> None:
        self.arrays, self.n, self.chunk_size = list(arrays), n, chunk_size
        # A long pass streams wide rows far faster than they can be fetched one by one.
        wide = sum(array.shape[1] for array in self.arrays) > 8
        self.pass_cost = max(n / 8, min(n / 4, 10_000)) if wide else n / 4
        self._first = first or 0
        # A block is read in a Dask task, and Dask keeps the other cores busy.
        self._threads = min(os.cpu_count() or 1, _MOST_THREADS) if first is None else 1

    def take(self, positions: np.ndarray) -> Chunk:
        """Fetch the rows at ``positions``, counted from the start of these arrays."""
        # ``take`` would first copy the whole of an array that has another layout.
        parts = (
            a.take(positions, 0) if a.flags.c_contiguous else gather(a, positions)
            for a in self.arrays
        )
        return Chunk(positions + self._first, list(parts))

    def sample(self, count: int, rng: np.random.Generator) -> Chunk:
        """Draw rows uniformly, with replacement."""
        positions = rng.integers(self.n, size=count)
        return Chunk(positions + self._first, [gather(array, positions) for array in self.arrays])

    def _map(self, function: Callable[[Chunk], Any]) -> Iterator:
        """Results come in row order, so sums do not depend on the threads."""

        def visit(start: int) -> Any:
            rows = slice(start, start + self.chunk_size)
            positions = range(self._first, self._first + self.n)[rows]
            with np.errstate(all="ignore"):  # callers look for non-finite results themselves
                return function(Chunk(positions, [array[rows] for array in self.arrays]))

        starts = range(0, self.n, self.chunk_size)
        if len(starts) < 4 or self._threads == 1:
            yield from map(visit, starts)
            return
        # A pool for each pass: no thread is alive when PyMC forks.
        with ThreadPoolExecutor(self._threads) as pool:
            yield from pool.map(visit, starts)

    def sum(self, function: Callable[[Chunk], Any]) -> Any:
        """Make one pass, and add up the results."""
        return reduce(operator.add, self._map(function))

    def weigh(
        self, function: Callable[[Chunk], tuple[Any, Weights]], n_strata: int
    ) -> tuple[Any, WeightedRows]:
        """Make one pass. Return the sum of the first results, and keep the weights."""
        for k, (part, weights) in enumerate(self._map(function)):
            if k == 0:
                entries = len(weights.values)
                total, whole = (
                    part,
                    Weights(
                        np.empty((entries, self.n), "f4"), np.empty((entries - 1, self.n), "i4")
                    ),
                )
            else:
                total = total + part
            rows = slice(k * self.chunk_size, (k + 1) * self.chunk_size)
            whole.values[:, rows] = weights.values * (1 + 1e-6)  # float32 must not round them down
            whole.strata[:, rows] = weights.strata
        return total, WeightedRows(self, whole, n_strata)

    def forget(self) -> None:
        """Do nothing: no row is fetched ahead."""

    def deal(self, shards: int, rng: np.random.Generator) -> list["MemoryRows"]:
        """Deal the rows at random into equal shards."""
        seed = int(rng.integers(2**63))
        return [self.hand(shards, k, seed) for k in range(shards)]

    def hand(self, shards: int, shard: int, seed: int) -> "MemoryRows":
        """Copy one shard's rows. Blocks take up the deal where the last one left off."""
        turns = np.random.default_rng([seed, self._first]).permutation(self.n) + self._first
        positions = np.flatnonzero(turns % shards == shard)
        return MemoryRows(self.take(positions).arrays, len(positions), self.chunk_size, 0)
