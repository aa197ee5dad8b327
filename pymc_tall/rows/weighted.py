"""Draw rows in proportion to their bounds.

The bound of row i is Σ_b c_ib M_b. The weights c are fixed at set-up, and the factors M depend on
θ. A stratum b is one of the few numbers that say how far θ is from the anchor: stratum 0 stands for
all dense coefficients, and stratum 1 + k for the indexed coefficient k. Drawing a stratum in
proportion to M_b Σ_i c_ib, then a row in proportion to c_ib, gives each row the right chance.
Within a stratum, the draw does not depend on θ.
"""

from typing import NamedTuple

import numpy as np

from pymc_tall.rows.memory import Chunk, MemoryRows


class Weights(NamedTuple):
    """The weights c of some rows. Both arrays are (entries of a row, rows)."""

    values: np.ndarray
    strata: np.ndarray  # without the first entry, which is always in stratum 0

    def bounds(self, factors: np.ndarray) -> np.ndarray:
        """Return the bound of each row."""
        bounds = self.values[0] * factors[0]
        if len(self.strata):
            bounds += (self.values[1:] * factors[self.strata]).sum(axis=0)
        return bounds


class WeightedRows:
    """Rows in memory with their weights, laid out for drawing."""

    def __init__(self, rows: MemoryRows, weights: Weights, n_strata: int) -> None:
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
        positions = self._cumulative.searchsorted(targets)
        if len(self._owners):
            indexed = positions >= self._rows.n
            positions[indexed] = self._owners[positions[indexed] - self._rows.n]
        return self.take(positions)

    def take(self, positions: np.ndarray) -> tuple[Chunk, Weights]:
        """Fetch the rows at ``positions`` with their weights."""
        values, strata = self._weights
        weights = Weights(values[:, positions].astype(float), strata[:, positions])
        return self._rows.take(positions), weights
