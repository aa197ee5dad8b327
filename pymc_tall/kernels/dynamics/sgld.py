"""Stochastic-gradient Langevin dynamics (Welling & Teh 2011), in whitened coordinates."""

import math

import numpy as np
from numba.typed import List

from pymc_tall._jit import add_scaled, jit
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.dynamics.stochastic_gradient import estimate
from pymc_tall.kernels.propose.metric import DenseMetric, colour, whiten_gradient


@jit
def sgld(
    density: Density,
    buffer: List,
    first: int,
    metric: DenseMetric,
    step_sizes: np.ndarray,
    theta: np.ndarray,
    squares: np.ndarray,
    rng: np.random.Generator,
) -> bool:
    """Take the steps θ ← θ + (ε/2) ĝ + N(0, ε) in place, on the batches from ``first`` on.

    Adds each ĝ² to ``squares``. Returns False if the chain blew up.
    """
    d = len(theta)
    gradient, white, move = np.empty(d), np.empty(d), np.empty(d)
    for k in range(len(step_sizes)):
        epsilon = step_sizes[k]
        if not estimate(density, buffer, first + k, theta, gradient):
            return False
        whiten_gradient(metric, gradient, white)
        for j in range(d):
            squares[j] += white[j] * white[j]
            white[j] = epsilon / 2 * white[j] + math.sqrt(epsilon) * rng.standard_normal()
        colour(metric, white, move)
        add_scaled(theta, 1.0, move)
    return True


def inflation(step_size: float, squares: np.ndarray) -> np.ndarray:
    """Return the share by which each variance is too large, given the mean of ĝ² along the chain.

    At stationarity E[θ²] does not change, so −E[θ ĝ] = 1 + (ε/4) E[ĝ²]. For a Gaussian target, the
    left side is the chain's variance over the true one.
    """
    return step_size / 4 * squares
