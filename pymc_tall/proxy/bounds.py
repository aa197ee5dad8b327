"""Bound each row's residual over the trust region, by interval arithmetic on the row formula.

Let predictor j of a row move by at most x_j = Σ_b s_jb ρ_b, for the radii ρ_b of ``region.py``. By
Taylor's theorem the residual is at most a polynomial P(x) of degree p with positive coefficients:
the sizes of the p-th derivatives over the row's box. By the inequality of arithmetic and geometric
means, P(x) ≤ Σ_b c_b ρ_b^p, with weights c_b = Σ_j W_j s_jb (see ``Formula.remainder``).

With the cubic, the remainder has degree 4, and the third-order terms that the cubic leaves out are
added. Both fit under c_b ρ_b³ max(1, ρ_b / 2).
"""

import math
from itertools import product

import numpy as np

from pymc_tall._jit import dot
from pymc_tall.formula.program import run, run_intervals
from pymc_tall.kernels.predictors import Batch, along
from pymc_tall.model.terms.term import Term
from pymc_tall.proxy.region import Region

_QUARTIC_RADIUS = 2.0
_SMOOTH_JOIN = 1e-7  # branches this close meet smoothly; PyMC has float32 constants in some
_PIECES = {1: 6, 2: 3, 3: 2, 4: 2}  # for each predictor, when a box of this many is split


def point_factors(radii: np.ndarray, degree: int) -> np.ndarray:
    """Return M such that a residual at these radii is at most Σ_b c_b M_b."""
    if degree == 0:
        return radii
    cubes = radii * radii * radii
    return cubes if degree == 2 else cubes * np.maximum(1, radii / _QUARTIC_RADIUS)


def pair_factor(a: np.ndarray, b: np.ndarray, degree: int) -> float:
    """Return M_0 for the two ends of a move together, given their factors u.

    No row lines up with both ends, unless those line up with each other: for a unit vector x,
    |x·a|³ + |x·b|³ is at most max(|a|, |b|) times the largest eigenvalue of a aᵀ + b bᵀ.
    """
    aa, bb = dot(a, a), dot(b, b)
    radius, eigenvalue = max(aa, bb) ** 0.5, (aa + bb) / 2 + math.hypot((aa - bb) / 2, dot(a, b))
    return radius * eigenvalue * (1 if degree == 2 else max(1, radius / _QUARTIC_RADIUS))


def path_factors(start: np.ndarray, end: np.ndarray, step: float, degree: int) -> np.ndarray:
    """Return M for the change in a residual along a move whose largest radius is ``step``.

    It integrates the derivative of the bound along the way, and so vanishes with the step.
    """
    if degree == 0:
        return np.full(len(start), step)
    factors = step * (start * start + start * end + end * end)
    if degree == 2:
        return factors
    return factors * np.maximum(1, np.maximum(start, end) * (4 / 3 / _QUARTIC_RADIUS))


class Boxes:
    """For some rows: the predictors at the anchor, and how far they can move."""

    def __init__(self, term: Term, batch: Batch, eta: np.ndarray, region: Region) -> None:
        self.term, self.batch, self.eta = term, batch, eta
        self.along_factors = moves = along(term.design, batch, region.loadings)
        # s_i0 for each predictor, and s_ik for each indexed slot
        self.shared = np.sqrt(moves.shape[1] * np.einsum("jfi,jfi->ji", moves, moves))
        self.own = np.abs(batch.columns[term.design.indexed[:, 1]]) * region.sd[batch.indices]
        self.owners = term.design.indexed[:, 0]
        self.typical = self.shared + self.by_predictor(self.own)  # at radii of 1
        self.half_widths = region.limits[0] * self.shared
        self.half_widths += self.by_predictor(self.own * region.limits[1:][batch.indices])

    def by_predictor(self, values: np.ndarray) -> np.ndarray | float:
        """Add up values of the indexed slots for each predictor."""
        if not len(values):
            return 0.0
        return (self.owners == np.arange(len(self.eta))[:, None]) @ values

    def weights(self, degree: int, thirds: np.ndarray, negligible: float) -> np.ndarray:
        """Return c, as (1 + indexed slots, rows). It is not finite for a row that has no bound.

        ``thirds`` holds each f_jjj at the anchor. A weight below ``negligible`` is not refined.
        """
        order = degree + 1
        shares = self._shares(order, slice(None), self.eta, self.half_widths)
        self._refine(order, shares, negligible)
        if degree == 3:
            shares = _QUARTIC_RADIUS * shares + self._shares(3, slice(None), self.eta, 0.0)
        weights = np.vstack([(shares * self.shared).sum(axis=0), shares[self.owners] * self.own])
        if degree == 3:  # take out the shares of x³ and 3x²δ, which the proxy has
            size, shared = np.abs(thirds[self.owners]) / 6 * self.own**2, self.shared[self.owners]
            weights -= np.vstack([(size * shared).sum(axis=0), size * (self.own + 2 * shared)])
            np.maximum(weights, 0, out=weights)
        weights[0, self._kinked(order)] = np.inf
        return weights

    def _shares(
        self, order: int, rows: slice | np.ndarray, centres: np.ndarray, widths: np.ndarray | float
    ) -> np.ndarray:
        s, columns = self.typical[:, rows], np.ascontiguousarray(self.batch.columns[:, rows])
        program = self.term.formula.remainder(order)
        if not np.any(widths) and not self.term.formula.bounds_by_direction(order):
            return run(program, columns, _stack(centres, s))[1:]
        low, high = run_intervals(
            program, columns, _stack(centres - widths, -s), _stack(centres + widths, s)
        )
        # Where f itself may be infinite, the box reaches an edge of the support.
        return np.where(np.isfinite(high[0] - low[0]), high[1:], np.inf)

    def _refine(self, order: int, shares: np.ndarray, negligible: float) -> None:
        """Split the boxes that matter, since interval arithmetic overstates more on wide ones."""
        k = len(self.eta)
        rows = np.flatnonzero(~((shares * self.typical).sum(axis=0) < negligible))
        if k not in _PIECES or not len(rows):
            return
        eta, widths = self.eta[:, rows], self.half_widths[:, rows] / _PIECES[k]
        best = np.zeros_like(eta)
        for corner in product(range(1 - _PIECES[k], _PIECES[k], 2), repeat=k):
            centres = eta + np.array(corner)[:, None] * widths
            np.maximum(best, self._shares(order, rows, centres, widths), out=best)
        shares[:, rows] = np.minimum(shares[:, rows], best)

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
            self.batch.select(rows).columns,
            _stack(eta - widths, eta, direction),
            _stack(eta + widths, eta, direction),
        )
        return rows[~((high - low).sum(axis=0) < _SMOOTH_JOIN)]


def _stack(*groups: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.vstack(groups))
