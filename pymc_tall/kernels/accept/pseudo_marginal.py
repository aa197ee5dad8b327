"""Pseudo-marginal Metropolis–Hastings with the block-Poisson estimator (Quiroz et al. 2021)."""

from typing import NamedTuple

import numpy as np

from pymc_tall.kernels.accept.acceptance import Point
from pymc_tall.kernels.accept.decision import Decision

_BLOCKS = 10  # one is drawn again with each move, so successive estimates correlate at 0.9
_MARGIN = 1.1  # of the rate over the bound, which keeps every factor away from 0
_LOWEST_RATE = 10.0  # a row for each block


class _Rows(NamedTuple):
    """The estimator's random numbers."""

    positions: np.ndarray
    blocks: np.ndarray


class PseudoMarginalTest:
    """Replace exp(Σ R_i) by an unbiased estimate, which is kept until a move is accepted.

    Z = S R_i / B_i, for a row drawn in proportion to its bound, has mean Σ R_i and |Z| ≤ S. The
    product of Poisson(λ) factors 1 + Z/λ has mean exp(Σ R_i), and is positive if λ > S. Outside the
    trust region the estimate is the exact value, whatever the rows.
    """

    _point: Point | None = None  # at which the estimate was made

    def _start(self, d: Decision) -> float:
        """Draw the first rows, and return their estimate. It needs R_i at single points."""
        self.residuals, self.rng = d._residuals, d.rng
        self._bound = self.residuals.region_bound()
        self._rate = max(_MARGIN * self._bound.total, _LOWEST_RATE) if self._bound else np.inf
        if self._rate >= self.residuals.pass_cost:
            self._bound = None
        self._rows, point = _Rows(np.empty(0, int), np.empty(0, int)), d._move.current
        for block in range(_BLOCKS):
            self._rows = self._redrawn(block, 2 * self._rate)
        # Given θ, a row comes at the rate λ (1 + Z/λ), which is a thinning of the rate 2λ.
        factors = self._factors(point, self._rows) if self._bound and point.inside else 1.0
        kept = 2 * self.rng.random(len(self._rows.blocks)) < factors
        self._rows = _Rows(*(array[kept] for array in self._rows))
        return self._estimate(point, self._rows)

    def __call__(self, d: Decision) -> bool:
        """Decide on the new θ and one new block of rows together."""
        if self._point is not d._move.current:  # the chain is new, or has come from another mode
            self._point, self._log_estimate = d._move.current, self._start(d)
        rows = self._redrawn(int(self.rng.integers(_BLOCKS)), self._rate)
        log_estimate = self._estimate(d._move.proposed, rows)
        accepted = d.threshold < log_estimate - self._log_estimate
        if accepted:
            self._point, self._rows, self._log_estimate = d._move.proposed, rows, log_estimate
        return accepted

    def _redrawn(self, block: int, rate: float) -> _Rows:
        if self._bound is None or self._bound.total == 0:
            return self._rows
        count, kept = self.rng.poisson(rate / _BLOCKS), self._rows.blocks != block
        new = self.residuals.draw(self._bound, count, self.rng).positions
        return _Rows(
            np.append(self._rows.positions[kept], new),
            np.append(self._rows.blocks[kept], np.full(count, block)),
        )

    def _estimate(self, point: Point, rows: _Rows) -> float:
        if self._bound is None or not point.inside:
            return self.residuals.totals(point)[0]
        return float(np.log(self._factors(point, rows)).sum())

    def _factors(self, point: Point, rows: _Rows) -> np.ndarray:
        assert self._bound
        sample = self.residuals.take(rows.positions, self._bound)
        return (
            1 + self._bound.total * self.residuals.at(sample, point)[0] / sample.bounds / self._rate
        )
