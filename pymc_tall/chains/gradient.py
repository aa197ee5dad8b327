"""A chain's supply of minibatches for the stochastic gradient."""

import numpy as np

from pymc_tall.fit.result import Setup
from pymc_tall.kernels.direct_rows import NO_ROWS
from pymc_tall.kernels.dynamics.stochastic_gradient import (
    Minibatches,
    add_to_buffer,
    estimate,
    new_buffer,
)
from pymc_tall.rows.source import Chunk

_BUFFER_ROWS = 16_384  # enough to spread Python's cost, and few enough to stay in the cache
_MOST_BATCHES = 2048  # so that a short run does not draw many more than it uses
_NO_BATCHES = Minibatches(*NO_ROWS[1:5], 0)


class StochasticGradient:
    """Unbiased estimates of the true posterior's gradient. No batch is handed out twice.

    A batch has about ``size`` rows, drawn uniformly with replacement from each term in proportion
    to its length. If ``size`` is None, it has one row of each term, drawn by weight.
    """

    def __init__(self, setup: Setup, size: int | None, rng: np.random.Generator) -> None:
        proxy = setup.proxy
        self._proxy, self._by_weight, self._rng = proxy, size is None, rng
        # The rows' control variate is the plain quadratic, so the density must hold just that.
        polynomial = proxy.polynomial
        quadratic = polynomial._replace(cubic=np.empty(0), damping=0 * polynomial.damping)
        self.density = setup.model.base.density(quadratic, proxy.direct, 1.0, setup.transport)
        shares = (term.rows.n / proxy.n_rows for term in proxy.terms)
        self._sizes = [max(round((size or 0) * share), 1) for share in shares]
        self.size = sum(self._sizes)
        self.cost = self.size + proxy.n_merged  # the rows that one estimate reads
        self._length = int(np.clip(_BUFFER_ROWS // max(self.size, 1), 1, _MOST_BATCHES))
        self._used = self._length

    def reserve(self, count: int) -> range:
        """Return the numbers in ``self.buffer`` of up to ``count`` new batches, and at least one."""
        if self._used == self._length:
            first, *others = [self._draw(t) for t in range(len(self._sizes))] or [_NO_BATCHES]
            self.buffer, self._used = new_buffer(first), 0
            for rows in others:
                add_to_buffer(self.buffer, rows)
        batches = range(self._used, min(self._used + count, self._length))
        self._used = batches.stop
        return batches

    def at(self, theta: np.ndarray, batch: int) -> np.ndarray:
        """Return ĝ(θ) on a reserved batch, or NaNs where θ is impossible."""
        gradient = np.zeros(len(theta))
        possible = estimate(self.density, self.buffer, batch, theta, gradient)
        return gradient if possible else gradient + np.nan

    def _draw(self, t: int) -> Minibatches:
        term, size = self._proxy.terms[t], self._sizes[t]
        draw = self._weighted if self._by_weight else self._uniform
        chunk, counts = draw(t, size * self._length)
        slopes = term.formula.residual_gradient(self._proxy.kind.expands)
        counts *= self._proxy.tempering / size
        return Minibatches(slopes, term.design, term.batch(chunk), counts, size)

    def _uniform(self, t: int, count: int) -> tuple[Chunk, np.ndarray]:
        """Return rows, each with 1 / its chance; or with 0 if it is a direct row."""
        rows, direct = self._proxy.terms[t].rows, self._proxy.direct_positions[t]
        chunk, counts = rows.sample(count, self._rng), np.full(count, float(rows.n))
        if len(direct):
            nearest = direct[direct.searchsorted(chunk.positions) % len(direct)]
            counts[nearest == chunk.positions] = 0
        return chunk, counts

    def _weighted(self, t: int, count: int) -> tuple[Chunk, np.ndarray]:
        assert self._proxy.weighted is not None
        rows = self._proxy.weighted[t]
        if not (total := rows.totals.sum()):  # no row has a residual
            return self._uniform(t, count)[0], np.zeros(count)
        strata = self._rng.choice(len(rows.totals), count, p=rows.totals / total)
        chunk, weights = rows.draw(strata, self._rng)
        return chunk, total / weights.values.sum(axis=0)
