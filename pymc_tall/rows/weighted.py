"""Draw rows in memory in proportion to their weights."""

import numpy as np

from pymc_tall.rows.gather import search
from pymc_tall.rows.source import Chunk, Rows, Weights


class WeightedRows:
    """Implements ``Weighted``, by searching the weights' running total."""

    def __init__(self, rows: Rows, weights: Weights, n_strata: int) -> None:
        self._rows = rows
        self._weights = weights
        indexed = weights.strata.ravel()
        # Entries are sorted by stratum. The first n are the rows themselves, in order.
        order = np.argsort(indexed, kind="stable")
        self._owners = order % rows.n
        self._ends = rows.n + np.bincount(indexed, minlength=n_strata).cumsum()
        self._cumulative = np.empty(weights.values.size)
        self._cumulative[: rows.n] = weights.values[0]
        self._cumulative[rows.n :] = weights.values[1:].ravel()[order]
        np.cumsum(self._cumulative, out=self._cumulative)
        self._tops = self._cumulative[self._ends - 1]
        self.totals = np.diff(self._tops, prepend=0.0)
        self.heaviest = float(weights.values.max(axis=1).sum(dtype=float))

    def draw(self, strata: np.ndarray, rng: np.random.Generator) -> tuple[Chunk, Weights]:
        """Draw one row from each of ``strata``, with replacement."""
        targets = self._tops[strata] - self.totals[strata] * rng.random(len(strata))
        positions = search(self._cumulative, targets)
        if len(self._owners):
            indexed = positions >= self._rows.n
            positions[indexed] = self._owners[positions[indexed] - self._rows.n]
        return self.take(positions)

    def take(self, positions: np.ndarray) -> tuple[Chunk, Weights]:
        """Fetch the rows at ``positions`` with their weights."""
        values, strata = self._weights
        weights = Weights(values.take(positions, 1).astype(float), strata.take(positions, 1))
        return self._rows.take(positions), weights
