"""Rows in Dask arrays. A pass is one task for each block, on whatever scheduler Dask would use.

Nothing is kept for each row. A row's weights are computed again, in its block, when random
rows are fetched. So a lost worker loses nothing, and memory does not grow with the rows.
"""

import operator
import zlib
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any
from weakref import WeakSet

import dask
import dask.array as da
import numpy as np
from threadpoolctl import threadpool_limits

from pymc_tall._errors import BadDataError
from pymc_tall.rows.frames import REMEDY
from pymc_tall.rows.memory import FETCH_COST, THREADS, MemoryRows
from pymc_tall.rows.pool import Pool
from pymc_tall.rows.relay import Relay
from pymc_tall.rows.source import Chunk, Seat, Weights

_POOL_BYTES = 2**25  # of random rows fetched ahead: each chain holds its own, so it must be small


class DaskRows:
    """Implements ``Rows``. A pickled copy holds no arrays, and asks the original for its passes."""

    def __init__(
        self, arrays: Sequence[Any], n: int, chunk_size: int, names: Sequence[str]
    ) -> None:
        widest = max((a for a in arrays if isinstance(a, da.Array)), key=lambda a: a.shape[1])
        self._lengths = np.array([length for length in widest.chunks[0] if length])
        self._starts = self._lengths.cumsum() - self._lengths
        chunks = tuple(self._lengths.tolist()), -1
        # Unoptimised, so that columns which come from one block share one read of it.
        aligned = [da.asarray(a).rechunk(chunks).to_delayed(False)[:, 0] for a in arrays]
        self._blocks = [
            dask.delayed(MemoryRows)(list(parts), int(length), chunk_size, int(start))
            for length, start, *parts in zip(self._lengths, self._starts, *aligned)
        ]
        self._checksums = _Checksums(names)
        self._relay, self.passes = Relay(partial(_run, self._blocks, self._checksums)), 0.0
        self.n, self.chunk_size, self.refills = n, chunk_size, 0
        row_bytes = 8 * (2 + sum(a.shape[1] for a in arrays))  # with its position and weight
        self.pass_cost = min(n / FETCH_COST, _POOL_BYTES / row_bytes)
        self._pools: WeakSet[Pool] = WeakSet()
        self._uniform = self.new_pool(np.ones(1))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_blocks": [], "_pools": None, "_uniform": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _pools=WeakSet())
        self._uniform = self.new_pool(np.ones(1))

    def new_pool(self, totals: np.ndarray, kept: tuple | None = None) -> Pool:
        """Return a pool that follows set-up and the chains."""
        self._pools.add(pool := Pool(totals, int(self.pass_cost), kept))
        return pool

    def end_set_up(self) -> None:
        """Keep the rows that were drawn by weight. Uniform ones would travel with every task."""
        for pool in set(self._pools) - {self._uniform}:
            pool.keep()

    def begin_chain(self, seat: Seat, rng: np.random.Generator) -> None:
        """Give the chain its part of the kept rows."""
        seed = rng.integers(2**63)  # the same for all, since pools come in any order
        for pool in self._pools:
            pool.begin(seat, np.random.default_rng(seed))

    def _run(self, tasks: dict[int, Any]) -> list:
        self.passes += self._lengths[list(tasks)].sum() / self.n
        return self._relay(tasks)

    def _each(self, function: Callable[[MemoryRows], Any]) -> list:
        return self._run(dict.fromkeys(range(len(self._lengths)), function))

    def sum(self, function: Callable[[Chunk], Any]) -> Any:
        """Make one pass, and add up the results."""
        return reduce(operator.add, self._each(partial(MemoryRows.sum, function=function)))

    def sum_beside(self, function: Callable[..., Any], others: Callable[[range], list]) -> Any:
        """Make one pass. Dask computes each block's other arrays in the task that reads it."""
        bound, task = dask.delayed(function, traverse=False), dask.delayed(partial)
        blocks = (range(start, start + n) for start, n in zip(self._starts, self._lengths))
        tasks = {b: task(_beside, bound, others(rows)) for b, rows in enumerate(blocks)}
        return reduce(operator.add, self._run(tasks))

    def has_changed(self) -> bool:
        """Read every block, and compare its checksums."""
        try:
            self._each(id)
        except BadDataError:
            return True
        return False

    def weigh(self, function: Callable, n_strata: int) -> tuple[Any, "DaskWeighted"]:
        """Make one pass. Return the sum of the first results, and keep each block's total weights."""
        parts, totals, heaviest = zip(*self._each(partial(_weigh, function, n_strata)))
        weighted = DaskWeighted(self, function, np.array(totals), max(heaviest))
        return reduce(operator.add, parts), weighted

    def take(self, positions: np.ndarray) -> Chunk:
        """Fetch the rows at ``positions``. It reads every block that holds one."""
        blocks = self._starts.searchsorted(positions, side="right") - 1
        within = positions - self._starts[blocks]
        return Chunk(
            positions, self.collect(blocks, lambda numbers: partial(_take, within[numbers]))
        )

    def collect(self, blocks: np.ndarray, task: Callable[[np.ndarray], Callable]) -> list:
        """Return arrays whose row k comes from block ``blocks[k]``.

        ``task(numbers)`` is the function that returns the rows with these numbers from their block.
        """
        order = blocks.argsort(kind="stable")
        present, firsts = np.unique(blocks[order], return_index=True)
        tasks = {b: task(numbers) for b, numbers in zip(present, np.split(order, firsts[1:]))}
        back = order.argsort()
        return [np.concatenate(parts)[back] for parts in zip(*self._run(tasks))]

    def sample(self, count: int, rng: np.random.Generator) -> Chunk:
        """Draw rows uniformly, with replacement."""

        def fetch(counts: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
            self.refills += 1
            positions, arrays = self.take(rng.integers(self.n, size=counts.sum()))
            return [np.asarray(positions), *arrays]

        positions, *arrays = self._uniform.draw(np.zeros(count, int), fetch, rng)
        return Chunk(positions, arrays)

    def deal(self, shards: int, rng: np.random.Generator) -> list:
        """Return a task for each shard."""
        seed, join = int(rng.integers(2**63)), dask.delayed(_join)
        if len(self._checksums.first) < len(self._blocks):  # each shard may read a block anew
            self._each(id)
        same = dask.delayed(self._checksums.unchanged)
        blocks = [same(b, block) for b, block in enumerate(self._blocks)]
        hands = ([b.hand(shards, k, seed) for b in blocks] for k in range(shards))
        return [join(parts) for parts in hands]


class DaskWeighted:
    """Implements ``Weighted``, from each block's total weight in each stratum."""

    def __init__(
        self,
        rows: DaskRows,
        function: Callable,
        by_block: np.ndarray,
        heaviest: float,
        kept: tuple | None = None,
    ) -> None:
        self._rows, self._function, self._by_block = rows, function, by_block
        self.totals, self.heaviest = by_block.sum(axis=0), heaviest
        self._pool = rows.new_pool(self.totals, kept)

    def __getstate__(self) -> tuple:
        return self._rows, self._function, self._by_block, self.heaviest, self._pool.kept

    def __setstate__(self, state: tuple) -> None:
        DaskWeighted.__init__(self, *state)

    def draw(self, strata: np.ndarray, rng: np.random.Generator) -> tuple[Chunk, Weights]:
        """Draw one row from each of ``strata``, with replacement."""
        values, row_strata, positions, *arrays = self._pool.draw(strata, self._fetch, rng)
        return Chunk(positions, arrays), Weights(values.T, row_strata.T)

    def _fetch(self, counts: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
        """Draw a block for each row, in proportion to its weight; then the row within the block."""
        self._rows.refills += 1
        strata, n_strata = np.arange(len(counts)).repeat(counts), len(counts)
        chances = self._by_block / np.where(self.totals, self.totals, 1)
        blocks = np.concatenate(
            [rng.choice(len(chances), counts[b], p=chances[:, b]) for b in np.flatnonzero(counts)]
        )

        def task(numbers: np.ndarray) -> Callable:
            return partial(
                _draw, self._function, n_strata, strata[numbers], int(rng.integers(2**63))
            )

        return self._rows.collect(blocks, task)

    def take(self, positions: np.ndarray) -> tuple[Chunk, Weights]:
        """Refuse: it would cost a pass each time. Steps that need it do not accept ``data``."""
        raise NotImplementedError


class _Checksums:
    """What each array held in each block, at its first read. Bounds hold for those rows only."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self.first: dict[int, list[int]] = {}

    def compare(self, b: int, checksums: list[int]) -> None:
        """Raise unless block number ``b`` is as it was."""
        for name, old, new in zip(self._names, self.first.setdefault(b, checksums), checksums):
            if old != new:
                raise BadDataError(
                    f"{f'data[{name!r}]' if name else 'A column of data'} gave other rows, or "
                    f"another order, when its block {b} was read again. It must not change while "
                    f"a step is in use. {REMEDY}"
                )

    def unchanged(self, b: int, block: MemoryRows) -> MemoryRows:
        """Return ``block``, if it is as it was."""
        self.compare(b, _checksums(block))
        return block


def _checksums(block: MemoryRows) -> list[int]:
    checksums = [0] * len(block.arrays)
    for start in range(0, block.n, block.chunk_size):  # a copy of a chunk stays in the cache
        parts = (np.ascontiguousarray(a[start : start + block.chunk_size]) for a in block.arrays)
        checksums = [zlib.crc32(part.data, so_far) for part, so_far in zip(parts, checksums)]
    return checksums


def local_workers() -> int:
    """Return the threads for Dask's local scheduler: its own setting, or else ours."""
    return dask.config.get("num_workers", THREADS)


def _run(
    blocks: list, checksums: _Checksums, tasks: dict[int, Callable[[MemoryRows], Any]]
) -> list:
    calls = (dask.delayed(_visit)(task, blocks[b]) for b, task in tasks.items())
    with threadpool_limits(1):  # Dask brings the threads
        # Off the main thread, Dask's local default would be more threads than cores.
        visits = dask.compute(*calls, num_workers=local_workers())
    for b, (found, _) in zip(tasks, visits):
        checksums.compare(int(b), found)
    return [result for _, result in visits]


def _visit(task: Callable[[MemoryRows], Any], block: MemoryRows) -> tuple[list[int], Any]:
    return _checksums(block), task(block)


def _beside(function: Callable, others: list, block: MemoryRows) -> Any:
    return block.sum_beside(function, lambda _: others)


def _weigh(function: Callable, n_strata: int, block: MemoryRows) -> tuple:
    total, weighted = block.weigh(function, n_strata)
    return total, weighted.totals, weighted.heaviest


def _take(positions: np.ndarray, block: MemoryRows) -> list:
    return block.take(positions).arrays


def _draw(
    function: Callable, n_strata: int, strata: np.ndarray, seed: int, block: MemoryRows
) -> list:
    chunk, weights = block.weigh(function, n_strata)[1].draw(strata, np.random.default_rng(seed))
    return [weights.values.T, weights.strata.T, chunk.positions, *chunk.arrays]


def _join(hands: list[MemoryRows]) -> MemoryRows:
    arrays = [np.concatenate(parts) for parts in zip(*(hand.arrays for hand in hands))]
    return MemoryRows(arrays, sum(hand.n for hand in hands), hands[0].chunk_size, 0)
