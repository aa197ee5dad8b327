"""A short run of NUTS on the proxy posterior. It finds the anchor, the region and the metric."""

from typing import NamedTuple

import numpy as np

from pymc_tall.kernels.density import Density, coefficients_at
from pymc_tall.kernels.metric import Metric
from pymc_tall.kernels.optimise import guess_scale
from pymc_tall.kernels.proposal import Hamiltonian, State
from pymc_tall.proxy.mode import objective


class Pilot(NamedTuple):
    """Draws from a proxy posterior, and the settings that gave them."""

    thetas: np.ndarray
    phis: np.ndarray
    metric: Metric
    step_size: float


def begin(density: Density, theta: np.ndarray, rng: np.random.Generator) -> Pilot:
    """Return rough settings at ``theta``, as a pilot of one draw."""
    metric = Metric.diagonal(guess_scale(objective(density), theta, rng))
    return Pilot(theta[None], coefficients_at(density, theta)[None], metric, 0.5)


def run_pilot(density: Density, last: Pilot, draws: int, rng: np.random.Generator) -> Pilot:
    """Go on from ``last``: tune, then draw."""
    is_first = len(last.thetas) == 1
    # Windows of 10, 20, 40 and 80 draws, or one of 100; then some draws for the step size.
    first_window, tune = (10, 190) if is_first else (100, 140)
    proposal = Hamiltonian(density, last.metric, last.step_size, 1, first_window)
    state = State.at(density, last.thetas[-1])
    for _ in range(tune):
        state = proposal.propose(state, rng).state
        proposal.tune(state, True)
    proposal.stop_tuning()
    thetas = np.empty((draws, len(state.theta)))
    for k in range(draws):
        state = proposal.propose(state, rng).state
        thetas[k] = state.theta
    phis = np.array([coefficients_at(density, theta) for theta in thetas])
    return Pilot(thetas, phis, proposal.windows.metric, proposal.step_size)
