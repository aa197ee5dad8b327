"""The sequential t-test (Korattikara, Chen & Welling 2014)."""

import math

import numpy as np
from scipy.special import stdtr

from pymc_tall.kernels.accept.acceptance import next_look
from pymc_tall.kernels.accept.decision import Decision
from pymc_tall.kernels.accept.sequential import decide


class TTest:
    """Stop when a t-test at level ε tells the mean of draws from n values from the threshold."""

    def __init__(self, threshold: float, epsilon: float, batch_size: int, n: int) -> None:
        self._threshold = threshold
        self._epsilon = epsilon
        self._batch_size = batch_size
        self._n = n
        self._count, self._total, self._squares = 0, 0.0, 0.0

    def next_size(self) -> int:
        """Add a batch."""
        return min(next_look(self._count, self._batch_size), self._n)

    def look(self, values: np.ndarray) -> bool | None:
        """Take in more values. Say whether the mean is above the threshold, or None if unsure."""
        t = self._count = self._count + len(values)
        self._total += values.sum()
        self._squares += np.square(values).sum()
        if not math.isfinite(self._squares):  # a row is impossible at the proposed point
            return False
        mean = self._total / t
        variance = max(self._squares - t * mean**2, 0) / (t - 1)
        error = math.sqrt(variance / t * (1 - (t - 1) / (self._n - 1)))
        if error == 0 or stdtr(t - 1, -abs(mean - self._threshold) / error) < self._epsilon:
            return bool(mean > self._threshold)
        return None


def austerity_test(d: Decision, epsilon: float, batch_size: int) -> bool:
    """Add rows, without replacement, until a t-test is significant.

    Nothing bounds its error: the looks are not corrected for, and their mean may be far from normal.
    """
    if epsilon == 0 or d.n <= batch_size:
        return d.threshold < d.total()
    rule = TTest(d.threshold, epsilon, batch_size, d.n)
    return decide(d, rule, lambda size: d.n * d.uniform(size))
