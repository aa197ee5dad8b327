"""Divide all rows into blocks, so that each latent value is read by one block alone."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pymc_tall._errors import NotTallError
from pymc_tall.formula.expressions import ONE
from pymc_tall.model.checks.refusals import FEWEST_ROWS
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.latent.conditional import of_data
from pymc_tall.model.latent.reading import Reading, length
from pymc_tall.model.rules.blocks import by_size, membership
from pymc_tall.model.rules.sources import Pick

# Patterns of missing values that get a formula each. Without masks, H is the same in all their rows.
_MOST_PATTERNS = 16


def is_real(var: Variable) -> bool:
    """Say whether a variable is continuous."""
    return "float" in var.dtype


class Blocks:
    """Here row i of every array and latent variable makes block i, so nothing need be listed.

    A block numbers its real latent values from 0, and likewise its discrete ones.
    """

    def __init__(self, graph: Graph, n: int) -> None:
        self.graph, self.n = graph, n
        self.kinds: list[Any] = [range(n)]  # sets of blocks that share a formula
        self.codes: dict[Variable, np.ndarray] = {}  # the number of each row's first entry
        self._counts: dict[bool, Any] = {True: 0, False: 0}
        for var in graph.latent:
            self._number(var, graph.size(var) // length(graph, var))

    def _number(self, var: Variable, cells: int) -> None:
        self.codes[var] = np.broadcast_to(self._counts[is_real(var)], self.n)
        self._counts[is_real(var)] += cells

    def counts(self, real: bool, kind: Any) -> np.ndarray:
        """Return how many real, or discrete, latent values each of some blocks has."""
        return Pick.of(kind).take(np.broadcast_to(self._counts[real], self.n))

    def members(self, var: Variable, kind: Any) -> Iterator[tuple[Pick, np.ndarray]]:
        """Yield each block's first row of an array, its second, and so on, and who has one."""
        yield Pick.of(kind), np.broadcast_to(True, self.n)


class _Linked(Blocks):
    """Rows that read the same latent row belong together."""

    def __init__(self, graph: Graph, readings: Mapping[Variable, Reading], most_rows: int) -> None:
        lengths = {var: length(graph, var) for var in [*readings, *graph.latent]}
        starts = dict(zip(lengths, np.cumsum([0, *lengths.values()])))
        links, masked, size = [], [], sum(lengths.values())
        for array, reading in readings.items():
            for leaf, (var, _, pick) in reading.leaves.items():
                rows = np.arange(lengths[array])
                read = pick.take(np.arange(lengths[var]))
                if (mask := reading.is_read(leaf)) is not ONE:
                    rows = rows[of_data([mask], range(len(rows)))[0] != 0]
                    masked.append(starts[array] + rows)
                links.append([starts[array] + rows, starts[var] + read[rows]])
        ends = np.hstack(links)
        matrix = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (size, size))
        n, labels = connected_components(matrix, directed=False)
        self._labels = {var: labels[start:][: lengths[var]] for var, start in starts.items()}
        self._members = {v: membership(x, np.arange(len(x)), n) for v, x in self._labels.items()}
        sizes = np.array([np.diff(self._members[array].indptr) for array in readings])
        if sizes.max() > most_rows:
            raise NotTallError(
                f"it ties {sizes.max():,} rows together, and the limit is {most_rows}"
            )
        super().__init__(graph, n)
        hashes, rng = np.zeros(n), np.random.default_rng(0)
        for marks in [*sizes, *(np.bincount(labels[rows], minlength=n) for rows in masked)]:
            hashes += rng.random() * marks
        patterns = pd.factorize(hashes)[0]
        counts = np.bincount(patterns) * bool(masked)
        is_common = (counts >= FEWEST_ROWS) & (
            counts > np.sort(counts)[::-1][_MOST_PATTERNS:].max(initial=0)
        )
        self.kinds = [np.flatnonzero(patterns == k) for k in np.flatnonzero(is_common)]
        self.kinds += by_size(sizes.sum(axis=0), np.flatnonzero(~is_common[patterns]))

    def _number(self, var: Variable, cells: int) -> None:
        members, before = self._members[var], np.broadcast_to(self._counts[is_real(var)], self.n)
        places = np.argsort(members.indices) - members.indptr[self._labels[var]]
        self.codes[var] = before[self._labels[var]] + cells * places
        self._counts[is_real(var)] = before + cells * np.diff(members.indptr)

    def members(self, var: Variable, kind: Any) -> Iterator[tuple[Pick, np.ndarray]]:
        members = self._members[var]
        starts, sizes = members.indptr[kind], np.diff(members.indptr)[kind]
        for j in range(sizes.max()):  # a block that has no such row reads another, and masks it
            at = (starts + j * (j < sizes)).clip(max=members.nnz - 1)
            yield Pick.of(members.indices[at].astype(np.int64)), j < sizes


def blocks_of(graph: Graph, readings: Mapping[Variable, Reading], most_rows: int) -> Blocks:
    """``readings`` are of all rows of each array that reads a latent value."""
    lengths = {length(graph, var) for var in [*readings, *graph.latent]}
    picks = {leaf.pick for reading in readings.values() for leaf in reading.leaves.values()}
    if len(lengths) == 1 and picks == {Pick.of(range(n := max(lengths)))}:
        return Blocks(graph, n)
    if any(map(graph.is_remote, readings)):
        raise NotTallError("rows that share it may lie in different chunks of data=")
    return _Linked(graph, readings, most_rows)
