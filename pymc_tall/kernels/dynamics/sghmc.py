"""Stochastic-gradient Hamiltonian Monte Carlo (Chen, Fox & Guestrin 2014), whitened.

The paper's velocity is v = √η p. Keeping the momentum p lets the step size η change on the way.
"""

import math

import numpy as np
from numba.typed import List

from pymc_tall._jit import add_scaled, jit
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.dynamics.stochastic_gradient import estimate
from pymc_tall.kernels.propose.metric import DenseMetric, colour, whiten_gradient


@jit
def sghmc(
    density: Density,
    buffer: List,
    first: int,
    metric: DenseMetric,
    step_sizes: np.ndarray,
    frictions: np.ndarray,
    theta: np.ndarray,
    momentum: np.ndarray,
    last: np.ndarray,
    sums: np.ndarray,
    rng: np.random.Generator,
) -> bool:
    """Take the steps θ ← θ + v, v ← (1 − α) v + η ĝ + N(0, 2αη) in place.

    Adds each ĝ² to ``sums[0]``. Adds half the squared change from the ``last`` ĝ to ``sums[1]``.
    That is the noise's variance for small steps, and more for large ones.
    Returns False if the chain blew up.
    """
    d = len(theta)
    gradient, white, move = np.empty(d), np.empty(d), np.empty(d)
    for k in range(len(step_sizes)):
        root, alpha = math.sqrt(step_sizes[k]), frictions[k]
        colour(metric, momentum, move)
        add_scaled(theta, root, move)
        if not estimate(density, buffer, first + k, theta, gradient):
            return False
        whiten_gradient(metric, gradient, white)
        for j in range(d):
            kick = math.sqrt(2 * alpha) * rng.standard_normal()
            momentum[j] = (1 - alpha) * momentum[j] + root * white[j] + kick
            sums[0, j] += white[j] * white[j]
            sums[1, j] += (white[j] - last[j]) ** 2 / 2
            last[j] = white[j]
    return True


def inflation(
    step_size: float, friction: float, squares: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """Return the share by which each variance is too large; exact for a Gaussian target.

    ``squares`` is the mean of ĝ² along the chain, and ``noise`` the variance of ĝ at a fixed θ.
    """
    heating = noise / (2 * max(friction, 1e-9))  # without friction it has no limit
    return step_size * ((squares - noise) / (4 - 2 * friction) + heating)
