"""Tuning a proposal, without knowing how long tuning will last."""

import math
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from pymc_tall.kernels.propose.metric import DenseMetric, fit_metric

# Among more parameters than this, the worst R-hat passes 1.01 unless their spreads mix well too.
MANY_PARAMETERS = 30
_LONGEST_WINDOW = 1600  # draws; they are all kept, and more would hardly improve the metric


@cache
def blas_threads() -> ThreadpoolController:
    """Return the control of BLAS's threads. One thread gives the same sums in every process."""
    return ThreadpoolController()


class DualAveraging:
    """Move a step size towards a target acceptance rate (Hoffman & Gelman 2014, §3.2)."""

    def __init__(self, step_size: float, target: float, gamma: float = 0.05) -> None:
        """A larger γ gives smaller changes. Its default, the 10 and the 0.75 are the paper's."""
        self.current = self.averaged = step_size
        self._centre = math.log(step_size)
        self._target, self._gamma = target, gamma
        self._count, self._shortfall = 0, 0.0

    def update(self, acceptance: float, largest: float = 1e80) -> None:
        """Take in one step's acceptance probability."""
        self._count += 1
        self._shortfall += (self._target - acceptance - self._shortfall) / (self._count + 10)
        log_size = self._centre - math.sqrt(self._count) / self._gamma * self._shortfall
        self.current = math.exp(min(max(log_size, -200), math.log(largest)))  # no overflow
        newest = (self._count + 5) ** -0.75  # the first updates are wild, and tuning may end there
        self.averaged = self.averaged ** (1 - newest) * self.current**newest


class MetricWindows:
    """Fit the metric again after each of some windows that double."""

    def __init__(self, metric: DenseMetric, first: int, draws_only: bool = False) -> None:
        self.metric, self._draws_only = metric, draws_only
        self._length = first
        self._draws: list[np.ndarray] = []
        self._gradients: list[np.ndarray] = []

    def update(self, theta: np.ndarray, gradient: np.ndarray) -> bool:
        """Take in one draw, and say whether the metric changed."""
        self._draws.append(theta)
        self._gradients.append(gradient)
        if len(self._draws) < self._length:
            return False
        draws, gradients = np.array(self._draws), np.array(self._gradients)
        if self._draws_only:  # the gradients of a Gaussian with their variances
            z = (draws - draws.mean(axis=0)) / (sd := draws.std(axis=0))
            if len(z) > 2 * len(sd) and np.isfinite(z).all():  # enough for their correlations too
                z = z @ np.linalg.pinv(z.T @ z / len(z), hermitian=True)
            gradients = -z / sd
        with blas_threads().limit(limits=1):
            self.metric = fit_metric(draws, gradients, self.metric)
        self._draws, self._gradients = [], []
        self._length = min(2 * self._length, _LONGEST_WINDOW)
        return True


def steps_needed(draws: np.ndarray, steps: int, correlation: float) -> int:
    """Return the steps a draw that bring every parameter's autocorrelation down to ``correlation``.

    ``draws`` were ``steps`` apart. Each parameter is treated as AR(1).
    """
    n, d = draws.shape
    x = draws - draws.mean(axis=0)
    if not x.any():
        return steps
    worst = autocorrelations(x).max()
    worst -= math.sqrt(2 * math.log(d) * (1 - worst**2) / n)  # the largest of d estimates is high
    if d > MANY_PARAMETERS:
        worst = max(worst, autocorrelations(x**2 - (x**2).mean(axis=0)).mean())
    worst = min(max(worst, 0.05), 0.95)  # a window cannot resolve more
    return math.ceil(steps * math.log(correlation) / math.log(worst))


def autocorrelations(centred: np.ndarray) -> np.ndarray:
    """Return the correlation of each column of draws with the next draw."""
    return (centred[1:] * centred[:-1]).sum(axis=0) / (centred**2).sum(axis=0).clip(1e-300)
