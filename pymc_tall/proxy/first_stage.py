"""Settings for the Hamiltonian first stage, chosen once for all chains."""

from typing import NamedTuple

import numpy as np

from pymc_tall.kernels.adaptation import steps_needed
from pymc_tall.kernels.proposal import Hamiltonian, State
from pymc_tall.proxy.pilot import draw
from pymc_tall.proxy.residuals import Point, Residuals
from pymc_tall.proxy.setup import Proxy

_MOST_SLACK = 0.5
_MOST_REPEATS = 8
_MOST_CAUTION = 1 / 8


class FirstStage(NamedTuple):
    """How NUTS runs on the proxy posterior."""

    power: float = 1.0  # β: below 1, the tails of the proposals cover the true posterior's
    repeats: int = 1
    caution: float = 1.0  # the step size, over the one that tuning finds


def choose_first_stage(proxy: Proxy, rng: np.random.Generator) -> FirstStage:
    """Spend gradients, which read hardly any rows, where NUTS diverges or mixes slowly."""
    pilot, density, caution = proxy.pilot, proxy.density(), 1.0
    while pilot.diverged and caution > _MOST_CAUTION and proxy.n_merged < 0.01 * proxy.split.n_rows:
        caution /= 2
        proposal = Hamiltonian(density, pilot.metric, pilot.step_size / 2, 1)
        pilot = draw(proposal, State.at(density, pilot.thetas[-1]), len(pilot.thetas), rng)
    repeats = min(steps_needed(pilot.thetas, 1, 0.25), _MOST_REPEATS)
    return FirstStage(_choose_power(proxy, rng), repeats, caution)


def _choose_power(proxy: Proxy, rng: np.random.Generator) -> float:
    """Return 1 − slack / √d.

    The slack is about the sd that it adds to the log Metropolis ratio. It follows the sd of the
    residual sum, so a nearly perfect proxy keeps its acceptance rate of nearly 1.
    """
    pilot, residuals = proxy.pilot, Residuals(proxy)
    thetas = pilot.thetas[:: len(pilot.thetas) // 24]
    points = [residuals.point(State.at(residuals.density, theta)) for theta in thetas]
    sums = [_estimate(residuals, point, rng) for point in points if point.inside]
    slack = min(_MOST_SLACK, 3 * np.std(sums)) if len(sums) >= len(points) - 1 else _MOST_SLACK
    d = thetas.shape[1]
    logps = [point.state.logp for point in points]
    while slack > 0.05:
        # A heavy-tailed density can be improper at a power below 1: chains then sink without end.
        power = 1 - slack / np.sqrt(d)
        proposal = Hamiltonian(proxy.density(power), pilot.metric, pilot.step_size, 1, repeats=40)
        end = proposal.propose(State.at(proposal.density, thetas[0]), rng).state
        if end.logp / power > np.mean(logps) - 5 * np.std(logps) / power - 3:
            break
        slack /= 2
    return float(1 - slack / np.sqrt(d))


def _estimate(residuals: Residuals, point: Point, rng: np.random.Generator) -> float:
    bound = residuals.point_bound(point)
    if bound.total < 1e-6:
        return 0.0
    sample = residuals.draw(bound, int(np.clip(30 * bound.total, 50, 3000)), rng)
    return bound.total * np.mean(residuals.at(sample, point)[0] / sample.bounds)
