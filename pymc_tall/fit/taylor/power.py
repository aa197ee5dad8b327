"""The power at which proposals see the proxy posterior."""

import numpy as np

from pymc_tall.fit.cost import UNUSUAL
from pymc_tall.fit.pilot import WINDOW
from pymc_tall.fit.probing import ROUNDING, spaced
from pymc_tall.fit.result import Setup
from pymc_tall.kernels.propose.metric import LARGEST_BLOCK
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.proxy.residuals import Point, Residuals

MOST_WIDENING = 0.5  # at which about a third of the proposals are rejected
_HARMLESS = 0.05  # less widening is too little to make a density improper
_POINTS = 24  # of the pilot's draws: enough for an sd
_COVERED = 3  # sds of the residual sum
_AMONG_MANY = 4  # over √d, at most: more would cost acceptances, and hardly widen any one parameter
_FEWEST_ROWS, _MOST_ROWS = 50, 3000  # for an estimate; the first, for each unit of the bound


def choose_power(setup: Setup, rng: np.random.Generator) -> float:
    """Return β = 1 − widening / √d: at that power, the proposals' tails cover the true ones.

    The widening is about the sd that it adds to the log Metropolis ratio. It is three sds of the
    residual sum, so a nearly perfect proxy keeps its acceptance rate of nearly 1.
    """
    if setup.pilot.thetas.shape[1] > LARGEST_BLOCK:
        return 1.0  # it would reject one move in twenty, to widen each sd by under 1%
    pilot, residuals = setup.pilot, Residuals(setup.proxy, setup.density())
    thetas = spaced(pilot.thetas, _POINTS)
    points = [residuals.point(State.at(residuals.density, theta)) for theta in thetas]
    sums = [_estimate(residuals, point, rng) for point in points if point.inside]
    widening = _COVERED * np.std(sums) if len(sums) >= len(points) - 1 else np.inf
    root_d, logps = np.sqrt(thetas.shape[1]), [point.state.logp for point in points]
    widening = min(widening, MOST_WIDENING, _AMONG_MANY / root_d)
    while widening > _HARMLESS:
        # A heavy-tailed density can be improper at a power below 1: chains then sink without end.
        power, effort = 1 - widening / root_d, pilot.effort._replace(repeats=WINDOW // 2)
        proposal = pilot.sampler(setup.density(power), pilot.metric, pilot.step_size, effort)
        end = proposal.propose(State.at(proposal.density, thetas[0]), rng).state
        if end.logp / power > np.mean(logps) - UNUSUAL * (np.std(logps) / power + 0.5):
            break
        widening /= 2
    return float(1 - widening / root_d)


def _estimate(residuals: Residuals, point: Point, rng: np.random.Generator) -> float:
    """Estimate the sum of the residuals, with a standard error that is small beside 1."""
    bound = residuals.point_bound(point)
    if bound.total < ROUNDING:
        return 0.0
    sample = residuals.draw(bound, int(min(_FEWEST_ROWS * max(bound.total, 1), _MOST_ROWS)), rng)
    return bound.total * np.mean(residuals.at(sample, point)[0] / sample.bounds)
