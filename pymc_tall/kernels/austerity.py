"""The sequential t-test (Korattikara, Chen & Welling 2014)."""

import math

import numpy as np
from scipy.special import stdtr

from pymc_tall.kernels.acceptance import AcceptanceTest, Move, Residuals, Shuffle, next_look


class AusterityTest(AcceptanceTest):
    """Add rows, without replacement, until a t-test at level ε tells their mean from ψ.

    Nothing bounds its error: the looks are not corrected for, and their mean may be far from normal.
    """

    def __init__(
        self, residuals: Residuals, rng: np.random.Generator, epsilon: float, batch_size: int
    ) -> None:
        super().__init__(residuals, rng)
        self._epsilon, self._batch_size = epsilon, batch_size
        self._shuffle = Shuffle(residuals.n)

    def accepts(self, move: Move) -> bool:
        """Decide."""
        n, log_u = self.residuals.n, self.log_uniform()
        if self._epsilon == 0 or n <= self._batch_size:
            return log_u < move.known + self.full_pass(move)
        threshold = (log_u - move.known) / n
        t, total, squares = 0, 0.0, 0.0
        while True:
            stop = min(next_look(t, self._batch_size), n)
            sample = self.residuals.take(self._shuffle.rows(t, stop, self.rng))
            r = self.residuals.change(sample, move)
            t, total, squares = stop, total + r.sum(), squares + np.square(r).sum()
            if not math.isfinite(squares):  # a row is impossible at the proposed point
                return False
            mean = total / t
            variance = max(squares - t * mean**2, 0) / (t - 1)
            error = math.sqrt(variance / t * (1 - (t - 1) / (n - 1)))
            if error == 0 or stdtr(t - 1, -abs(mean - threshold) / error) < self._epsilon:
                return mean > threshold
