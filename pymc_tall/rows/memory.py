"""Rows held in memory, as views of the user's own arrays."""

import operator
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from typing import Any

import numba
import numpy as np

from pymc_tall.rows.gather import gather
from pymc_tall.rows.source import Chunk, Seat, Weights
from pymc_tall.rows.weighted import WeightedRows

# numba's setting follows the cores that we may use, and NUMBA_NUM_THREADS caps it. Beyond 8, memory
# bandwidth and the GIL are the limit.
THREADS = min(numba.config.NUMBA_NUM_THREADS, 8)
_FEWEST_CHUNKS = 4  # fewer do not repay the start of a pool of threads
_ROUND_UP = 1 + 1e-6  # float32 must not round weights down
MOST_FETCHED = 2**30  # bytes of data= that may be brought into memory
FETCH_COST = 4  # a row at random misses the cache, and takes as long as this many in a pass
# A long pass streams wide rows, of more than a cache line, far faster than they can be fetched.
_LONG_PASS, _WIDE, _WIDE_FETCH_COST = 40_000, 8, 8


class MemoryRows:
    """Implements ``Rows``. As one block of a larger table, its rows are numbered from ``first``."""

    passes, refills = 0.0, 0

    def __init__(
        self, arrays: Sequence[np.ndarray], n: int, chunk_size: int, first: int | None = None
    ) -> None:
        self.arrays, self.n, self.chunk_size = list(arrays), n, chunk_size
        self.pass_cost = n / FETCH_COST
        if n > _LONG_PASS and sum(array.shape[1] for array in self.arrays) > _WIDE:
            self.pass_cost = max(n / _WIDE_FETCH_COST, _LONG_PASS / FETCH_COST)
        self._first = first or 0
        # A block is read in a Dask task, and Dask keeps the other cores busy.
        self._threads = THREADS if first is None else 1

    def take(self, positions: np.ndarray) -> Chunk:
        """Fetch the rows at ``positions``, counted from the start of these arrays."""
        self.passes += len(positions) / self.n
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

        starts, self.passes = range(0, self.n, self.chunk_size), self.passes + 1
        if len(starts) < _FEWEST_CHUNKS or self._threads == 1:
            yield from map(visit, starts)
            return
        # A pool for each pass: no thread is alive when PyMC forks.
        with ThreadPoolExecutor(self._threads) as pool:
            yield from pool.map(visit, starts)

    def sum(self, function: Callable[[Chunk], Any]) -> Any:
        """Make one pass, and add up the results."""
        return reduce(operator.add, self._map(function))

    def sum_beside(self, function: Callable[..., Any], others: Callable[[range], list]) -> Any:
        """Make one pass, with the other arrays of all these rows."""
        rows = range(self._first, self._first + self.n)
        return self.sum(partial(function, others(rows), self._first))

    def has_changed(self) -> bool:
        """Return False: whoever owns the arrays watches them."""
        return False

    def weigh(
        self, function: Callable[[Chunk], tuple[Any, Weights]], n_strata: int
    ) -> tuple[Any, WeightedRows]:
        """Make one pass. Return the sum of the first results, and keep the weights."""
        total: Any = None
        for k, (part, weights) in enumerate(self._map(function)):
            if k == 0:
                values = np.empty((len(weights.values), self.n), "f4")
                strata = np.empty((len(weights.strata), self.n), "i4")
            total = total + part if k else part
            rows = slice(k * self.chunk_size, (k + 1) * self.chunk_size)
            values[:, rows], strata[:, rows] = weights.values * _ROUND_UP, weights.strata
        return total, WeightedRows(self, Weights(values, strata), n_strata)

    def end_set_up(self) -> None:
        """Do nothing: no row is fetched ahead."""

    def begin_chain(self, seat: Seat, rng: np.random.Generator) -> None:
        """Leave their cores to the other chains."""
        self._threads = seat.threads

    def deal(self, shards: int, rng: np.random.Generator) -> list["MemoryRows"]:
        """Deal the rows at random into equal shards."""
        seed = int(rng.integers(2**63))
        return [self.hand(shards, k, seed) for k in range(shards)]

    def hand(self, shards: int, shard: int, seed: int) -> "MemoryRows":
        """Copy one shard's rows. Blocks take up the deal where the last one left off."""
        turns = np.random.default_rng([seed, self._first]).permutation(self.n) + self._first
        positions = np.flatnonzero(turns % shards == shard)
        return MemoryRows(self.take(positions).arrays, len(positions), self.chunk_size, 0)
