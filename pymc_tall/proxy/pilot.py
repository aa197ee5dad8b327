"""A short run of NUTS on the proxy posterior. It finds the anchor, the region and the metric."""

from typing import NamedTuple

import numpy as np

from pymc_tall.kernels.density import Density, coefficients_at
from pymc_tall.kernels.metric import LARGEST_BLOCK, Metric
from pymc_tall.kernels.optimise import guess_scale
from pymc_tall.kernels.proposal import Hamiltonian, State
from pymc_tall.proxy.mode import objective


class Pilot(NamedTuple):
    """Draws from a proxy posterior, and the settings that gave them."""

    thetas: np.ndarray
    phis: np.ndarray
    metric: Metric
    step_size: float
    diverged: bool = False
    n_steps: float = 0.0  # leapfrog steps a draw


def begin(density: Density, theta: np.ndarray, rng: np.random.Generator) -> Pilot:
    """Return rough settings at ``theta``, as a pilot of one draw."""
    metric = Metric.diagonal(guess_scale(objective(density), theta, rng))
    return Pilot(theta[None], coefficients_at(density, theta)[None], metric, 0.5)


def run_pilot(density: Density, last: Pilot, draws: int, rng: np.random.Generator) -> Pilot:
    """Go on from ``last``: tune, then draw."""
    d = last.thetas.shape[1]
    longest = 80  # the last window; a dense metric needs more draws than there are parameters
    while longest < 2 * d <= 2 * LARGEST_BLOCK:
        longest *= 2
    first_window = 10 if len(last.thetas) == 1 else longest
    tune = 2 * longest - first_window + 40  # the last few draws are for the step size alone
    proposal = Hamiltonian(density, last.metric, last.step_size, first_window)
    state = State.at(density, last.thetas[-1])
    for _ in range(tune):
        state = proposal.propose(state, rng).state
        proposal.tune(state, True)
    proposal.stop_tuning()
    return draw(proposal, state, draws, rng)


def draw(proposal: Hamiltonian, state: State, draws: int, rng: np.random.Generator) -> Pilot:
    """Draw with fixed settings."""
    thetas, diverged, n_steps = np.empty((draws, len(state.theta))), False, 0
    for k in range(draws):
        state, _, steps, stats = proposal.propose(state, rng)
        thetas[k], diverged = state.theta, diverged or stats["diverging"]
        n_steps += steps
    phis = np.array([coefficients_at(proposal.density, theta) for theta in thetas])
    return Pilot(
        thetas, phis, proposal.windows.metric, proposal.step_size, diverged, n_steps / draws
    )
