"""Bound each row's residual over the trust region, by interval arithmetic on the row formula.

Let predictor j of a row move by at most x_j = Σ_b s_jb ρ_b, for the radii ρ_b of ``region.py``. By
Taylor's theorem the residual is at most a polynomial P(x) of degree p with positive coefficients:
the sizes of the p-th derivatives over the row's box. By the inequality of arithmetic and geometric
means, P(x) ≤ Σ_b c_b ρ_b^p, with weights c_b = Σ_j W_j s_jb (see ``Formula.remainder``).

With the cubic, the remainder is quartic, and the third-order terms that the cubic leaves out are
added. Both fit under c_b ρ_b³ max(1, ρ_b / 2).
"""

import math
from itertools import product
from typing import Any

import numpy as np

from pymc_tall.formula.program import run, run_intervals
from pymc_tall.kernels.predictors import Batch, along
from pymc_tall.model.terms.term import Term
from pymc_tall.proxy.kinds import QUARTIC_RADIUS, Kind
from pymc_tall.proxy.landmarks import Landmarks
from pymc_tall.proxy.region import Region

SMOOTH_JOIN = 1e-7  # branches this close meet smoothly; PyMC has float32 constants in some
# For each predictor, when a box of this many is split. It keeps the pieces to 16 at most.
_PIECES = {1: 6, 2: 3, 3: 2, 4: 2}


class Boxes:
    """For some rows: the predictors at the anchor, and how far they can move."""

    def __init__(
        self,
        term: Term,
        batch: Batch,
        eta: np.ndarray,
        region: Region,
        marks: Landmarks | None = None,
    ) -> None:
        self.term, self.batch, self.eta = term, batch, eta
        self.along_factors = moves = along(term.design, batch, region.loadings)
        # s_i0 for each predictor, and s_ik for each indexed slot
        self.by_factors = np.sqrt(moves.shape[1] * np.einsum("jfi,jfi->ji", moves, moves))
        if marks:
            self.by_factors = np.minimum(self.by_factors, marks.sizes(batch, region))
        self.shared_sd = np.sqrt(np.einsum("jfi,jfi,f->ji", moves, moves, region.spreads**2))
        self.by_group = np.abs(batch.columns[term.design.indexed[:, 1]]) * region.sd[batch.indices]
        self.owners = term.design.indexed[:, 0]
        self.typical = self.by_factors + self.by_predictor(self.by_group)  # at radii of 1
        self.half_widths = region.limits[0] * self.by_factors
        self.half_widths += self.by_predictor(self.by_group * region.limits[1:][batch.indices])

    def by_predictor(self, values: np.ndarray) -> np.ndarray | float:
        """Add up values of the indexed slots for each predictor."""
        if not len(values):
            return 0.0
        return (self.owners == np.arange(len(self.eta))[:, None]) @ values

    def weights(self, kind: Kind, thirds: np.ndarray, negligible: float) -> np.ndarray:
        """Return c, as (1 + indexed slots, rows). It is not finite for a row that has no bound.

        ``thirds`` holds each f_jjj at the anchor. A weight below ``negligible`` is not refined.
        """
        columns, eta, s = self.batch.columns, self.eta, self.typical
        parts = self._parts(kind.order, columns, s, eta, self.half_widths)
        self._refine(kind.order, parts, negligible)
        if kind.has_cubic:
            parts = QUARTIC_RADIUS * parts + self._parts(3, columns, s, eta, 0.0)
        dense, indexed = (parts * self.by_factors).sum(axis=0), parts[self.owners] * self.by_group
        weights = np.vstack([dense, indexed])
        if kind.has_cubic:
            weights = np.maximum(weights - self._in_cubic(thirds), 0)
        weights[0, self._kinked(kind.order)] = np.inf
        return weights

    def _in_cubic(self, thirds: np.ndarray) -> np.ndarray:
        """Return the weights of f_jjj (x³ + 3x²δ) / 6, which the proxy has and so need no bound.

        With x = s_k ρ_k and δ = s_0 ρ_0, the product 3 ρ_k² ρ_0 was bounded by 2 ρ_k³ + ρ_0³.
        """
        s_k, s_0 = self.by_group, self.by_factors[self.owners]
        size = np.abs(thirds[self.owners]) / 6 * s_k**2
        return np.vstack([(size * s_0).sum(axis=0), size * (s_k + 2 * s_0)])

    def _parts(
        self, order: int, columns: np.ndarray, s: np.ndarray, centres: np.ndarray, widths: Any
    ) -> np.ndarray:
        program = self.term.formula.remainder(order)
        if not np.any(widths) and not self.term.formula.bounds_by_direction(order):
            return run(program, columns, _stack(centres, s))[1:]
        low, high = run_intervals(
            program, columns, _stack(centres - widths, -s), _stack(centres + widths, s)
        )
        # Where f itself may be infinite, the box reaches an edge of the support.
        return np.where(np.isfinite(high[0] - low[0]), high[1:], np.inf)

    def _refine(self, order: int, parts: np.ndarray, negligible: float) -> None:
        """Split the boxes that matter, since interval arithmetic overstates more on wide ones."""
        k = len(self.eta)
        rows = np.flatnonzero(~((parts * self.typical).sum(axis=0) < negligible))
        if k not in _PIECES or not len(rows):
            return
        eta, widths = self.eta[:, rows], self.half_widths[:, rows] / _PIECES[k]
        columns, s = self.term.for_formula(self.batch, rows), self.typical[:, rows]
        best = np.zeros_like(eta)
        for corner in product(range(1 - _PIECES[k], _PIECES[k], 2), repeat=k):
            centres = eta + np.array(corner)[:, None] * widths
            np.maximum(best, self._parts(order, columns, s, centres, widths), out=best)
        parts[:, rows] = np.minimum(parts[:, rows], best)

    def _kinked(self, order: int) -> np.ndarray:
        """Return the rows whose box holds a kink or a jump, at which Taylor's theorem fails."""
        formula, eta, widths = self.term.formula, self.eta, self.half_widths
        if not formula.comparisons().n_outputs:
            return np.empty(0, int)
        low, high = run_intervals(
            formula.comparisons(), self.batch.columns, eta - widths, eta + widths
        )
        rows = np.flatnonzero((low != high).any(axis=0))
        eta, widths = eta[:, rows], widths[:, rows]
        # Any direction will do that is not special.
        direction = widths / np.sqrt(np.arange(1, len(eta) + 1) * math.e)[:, None]
        low, high = run_intervals(
            formula.branches(max(order, 3)),
            self.term.for_formula(self.batch, rows),
            _stack(eta - widths, eta, direction),
            _stack(eta + widths, eta, direction),
        )
        return rows[~((high - low).sum(axis=0) < SMOOTH_JOIN)]


def _stack(*groups: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.vstack(groups))
