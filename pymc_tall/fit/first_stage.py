"""Settings for the Hamiltonian first stage, chosen once for all chains."""

import numpy as np

from pymc_tall.fit.pilot import Pilot, draw
from pymc_tall.fit.setup import Proxy
from pymc_tall.kernels.propose.adaptation import MANY_PARAMETERS, steps_needed
from pymc_tall.kernels.propose.proposal import Effort, Hamiltonian, State
from pymc_tall.proxy.residuals import Point, Residuals

_MOST_SLACK = 0.5
_MOST_REPEATS = 8
_MOST_CAUTION = 1 / 8


def choose_effort(proxy: Proxy, rng: np.random.Generator) -> Effort:
    """Spend gradients, which read hardly any rows, where NUTS diverges or mixes slowly."""
    density, pilot, effort = proxy.density(), proxy.pilot, proxy.pilot.effort

    def rerun(effort: Effort) -> Pilot:
        size = effort.caution * proxy.pilot.step_size
        proposal = Hamiltonian(density, pilot.metric, size, 1, effort)
        return draw(proposal, State.at(density, pilot.thetas[-1]), min(len(pilot.thetas), 400), rng)

    def repeats(run: Pilot) -> int:
        return steps_needed(run.thetas, 1, 0.25)

    gradients_are_cheap = proxy.n_merged <= 0.01 * proxy.split.n_rows
    while pilot.diverged and effort.caution > _MOST_CAUTION and gradients_are_cheap:
        effort = effort._replace(caution=effort.caution / 2)
        pilot = rerun(effort)
    if pilot.thetas.shape[1] > MANY_PARAMETERS and gradients_are_cheap:
        # On a Gaussian, NUTS ends nearly opposite its start, at the same distance from the mean.
        # Two trajectories of half the length forget that distance as well.
        shorter = effort._replace(max_depth=max(round(np.log2(pilot.n_steps + 1)) - 1, 2))
        other = rerun(shorter)
        if repeats(other) * other.n_steps <= repeats(pilot) * pilot.n_steps:
            pilot, effort = other, shorter
    return effort._replace(repeats=min(repeats(pilot), _MOST_REPEATS))


def choose_power(proxy: Proxy, rng: np.random.Generator) -> float:
    """Return β = 1 − slack / √d: at that power, the tails of the proposals cover the true ones.

    The slack is about the sd that it adds to the log Metropolis ratio. It follows the sd of the
    residual sum, so a nearly perfect proxy keeps its acceptance rate of nearly 1.
    """
    pilot, residuals = proxy.pilot, Residuals(proxy)
    thetas = pilot.thetas[:: len(pilot.thetas) // 24]
    points = [residuals.point(State.at(residuals.density, theta)) for theta in thetas]
    sums = [_estimate(residuals, point, rng) for point in points if point.inside]
    slack = min(_MOST_SLACK, 3 * np.std(sums)) if len(sums) >= len(points) - 1 else _MOST_SLACK
    d = thetas.shape[1]
    slack = min(slack, 4 / np.sqrt(d))  # among many parameters, it hardly widens any one
    logps = [point.state.logp for point in points]
    while slack > 0.05:
        # A heavy-tailed density can be improper at a power below 1: chains then sink without end.
        power = 1 - slack / np.sqrt(d)
        proposal = Hamiltonian(
            proxy.density(power),
            pilot.metric,
            pilot.step_size,
            1,
            pilot.effort._replace(repeats=40),
        )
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
