"""The power β at which the first stage runs, so that its tails cover the true posterior's."""

import numpy as np

from pymc_tall.kernels.proposal import Hamiltonian, State
from pymc_tall.proxy.residuals import Point, Residuals
from pymc_tall.proxy.setup import Proxy

_MOST_SLACK = 0.5


def choose_power(proxy: Proxy, rng: np.random.Generator) -> float:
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
        proposal = Hamiltonian(proxy.density(power), pilot.metric, pilot.step_size, 40, 1)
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
