"""The minibatch Barker test (Seita, Pan, Chen & Canny 2017)."""

import math
from functools import cache

import numpy as np
from scipy.optimize import nnls
from scipy.special import expit, ndtr

from pymc_tall.kernels.accept.acceptance import AcceptanceTest, Move, Residuals, next_look


@cache
def correction() -> tuple[np.ndarray, np.ndarray]:
    """Return values and probabilities for X such that N(0, 1) + X is standard logistic.

    The paper solves this deconvolution by ridge regression and drops the negative masses.
    Non-negative least squares needs no such repair, and its error in the CDF is far smaller.
    """
    values, grid = np.linspace(-20, 20, 401), np.linspace(-30, 30, 601)  # tails under 1e-8
    masses = nnls(ndtr(grid[:, None] - values), expit(grid), maxiter=100_000)[0]
    return values, masses / masses.sum()


class BarkerTest(AcceptanceTest):
    """Barker's rule accepts if Δ + logistic noise > 0. Let a minibatch supply part of that noise."""

    def __init__(self, residuals: Residuals, rng: np.random.Generator, batch_size: int) -> None:
        super().__init__(residuals, rng)
        self._batch_size = batch_size
        self._values, masses = correction()
        self._cumulative = masses.cumsum()

    def accepts(self, move: Move) -> bool:
        """Decide."""
        n, b, total, squares = self.residuals.n, 0, 0.0, 0.0
        while (stop := next_look(b, self._batch_size)) < n:
            sample = self.residuals.take(self.rng.integers(n, size=stop - b))
            terms = n * self.residuals.change(sample, move)
            b, total, squares = stop, total + terms.sum(), squares + np.square(terms).sum()
            if not math.isfinite(squares):  # a row is impossible at the proposed point
                return False
            variance = max(squares / b - (total / b) ** 2, 0) / (b - 1)  # of the estimate of Δ
            if variance < 1:
                top_up = math.sqrt(1 - variance) * self.rng.standard_normal()
                k = self._cumulative.searchsorted(self._cumulative[-1] * self.rng.random())
                return move.known + total / b + top_up + self._values[k] > 0
            if b >= 10 * self._batch_size and variance * b > 2 * n:  # it would take all the rows
                break
        return move.known + self.full_pass(move) + self.rng.logistic() > 0
