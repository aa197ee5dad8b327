"""Settings for the Hamiltonian first stage, chosen once for all chains."""

import numpy as np

from pymc_tall.fit.pilot import Pilot, draw
from pymc_tall.fit.result import Setup
from pymc_tall.fit.setup import MOST_WIDENING
from pymc_tall.kernels.propose.adaptation import MANY_PARAMETERS, steps_needed
from pymc_tall.kernels.propose.proposal import Effort, Hamiltonian, State
from pymc_tall.proxy.residuals import Point, Residuals

_MOST_REPEATS, _MOST_CAUTION = 8, 1 / 8  # beyond these, the first stage would be the dearer one
_CORRELATION = 0.25  # between a proposal and its start; less would not show in the ESS
_CHEAP = 0.01  # the share of exact rows up to which extra gradients are worth having
_RERUN_DRAWS, _RESIDUAL_DRAWS = 400, 24  # enough for an autocorrelation, and for an sd
_COVER = 3  # the widening, in sds of the residual sum
_SLIGHT_WIDENING = 0.05  # too little to make a density improper
_SINKING_DRAWS, _SUNK_SDS = 40, 5  # a chain that has fallen so far in so few draws is sinking


def choose_effort(setup: Setup, rng: np.random.Generator) -> Effort:
    """Spend gradients, which read hardly any rows, where NUTS diverges or mixes slowly."""
    density, first = setup.density(), setup.fit.pilot
    pilot, effort = first, first.effort
    if first.discrete:  # its metric fits one value of them only
        return effort

    def rerun(effort: Effort) -> Pilot:
        proposal = Hamiltonian(density, first.metric, effort.caution * first.step_size, 1, effort)
        return draw(proposal, State.at(density, pilot.thetas[-1]), _RERUN_DRAWS, rng)

    def repeats(run: Pilot) -> int:
        return steps_needed(run.thetas, 1, _CORRELATION)

    gradients_are_cheap = setup.proxy.n_merged <= _CHEAP * setup.proxy.n_rows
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


def choose_power(setup: Setup, rng: np.random.Generator) -> float:
    """Return β = 1 − widening / √d: at that power, the proposals' tails cover the true ones.

    The widening is about the sd that it adds to the log Metropolis ratio. It follows the sd of the
    residual sum, so a nearly perfect proxy keeps its acceptance rate of nearly 1.
    """
    pilot, residuals = setup.fit.pilot, Residuals(setup.proxy, setup.density())
    thetas = pilot.thetas[:: len(pilot.thetas) // _RESIDUAL_DRAWS]
    points = [residuals.point(State.at(residuals.density, theta)) for theta in thetas]
    sums = [_estimate(residuals, point, rng) for point in points if point.inside]
    widening = _COVER * np.std(sums) if len(sums) >= len(points) - 1 else np.inf
    root_d, logps = np.sqrt(thetas.shape[1]), [point.state.logp for point in points]
    widening = min(widening, MOST_WIDENING, 4 / root_d)  # among many, it hardly widens any one
    while widening > _SLIGHT_WIDENING:
        # A heavy-tailed density can be improper at a power below 1: chains then sink without end.
        power, effort = 1 - widening / root_d, pilot.effort._replace(repeats=_SINKING_DRAWS)
        proposal = Hamiltonian(setup.density(power), pilot.metric, pilot.step_size, 1, effort)
        end = proposal.propose(State.at(proposal.density, thetas[0]), rng).state
        if end.logp / power > np.mean(logps) - _SUNK_SDS * np.std(logps) / power - 3:
            break
        widening /= 2
    return float(1 - widening / root_d)


def _estimate(residuals: Residuals, point: Point, rng: np.random.Generator) -> float:
    """Estimate the sum of the residuals, with a standard error that is small beside 1."""
    bound = residuals.point_bound(point)
    if bound.total < 1e-6:
        return 0.0
    sample = residuals.draw(bound, int(np.clip(30 * bound.total, 50, 3000)), rng)
    return bound.total * np.mean(residuals.at(sample, point)[0] / sample.bounds)
