"""Change the sampler where a pilot diverges or mixes slowly, once for all chains."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from pymc_tall._meter import STEP, Meter, OverBudget
from pymc_tall.fit import cost
from pymc_tall.fit.job import FEWEST_DRAWS, Job
from pymc_tall.fit.pilot import (
    SHORT_RUN,
    SLOW,
    WINDOW,
    Pilot,
    correlation_time,
    correlations,
    repeats_needed,
    rerun,
)
from pymc_tall.fit.probing import FEWEST_EFFECTS, NOWHERE, NUDGE, TINY
from pymc_tall.fit.result import Setup, Unsettled
from pymc_tall.fit.search.mode import Mode
from pymc_tall.kernels.propose.moves import Bimodal, Funnel
from pymc_tall.kernels.propose.nuts import MAX_DEPTH

_MOST_EFFORT = 8  # times the gradients, for smaller steps or for repeats: more would seem a hang
COMMON = 0.02  # of the draws diverge, if that is worth dear gradients to mend
_MOST_CARRYING = 3  # parameters; a kernel estimate of more is too rough to propose from
_SHORT_DEPTH = 5  # of trajectories, for parameters that are not in a funnel: 31 gradients

Rerun = Callable[[Pilot], Pilot]


def tuned(job: Job, mode: Mode, setup: Setup) -> Setup:
    """Return ``setup`` with the Hamiltonian proposal that its chains should use."""
    pilot, proxy, setup = setup.pilot, setup.proxy, setup._replace(unsettled=_unsettled(mode))
    # With discrete parameters, a metric fits one value of them only.
    if not job.needs.hamiltonian or pilot.discrete or not len(pilot.traces):
        return setup
    job.report("tuning the proposal")
    is_quick = cost.is_quick(proxy.n_merged, proxy.n_rows)
    density, draws = setup.density(), FEWEST_DRAWS if is_quick else WINDOW

    def again(pilot: Pilot) -> Pilot:
        """Make enough draws to see 1% of them diverge; or 5%, if trajectories are dear."""
        affordable = cost.MOMENT / (STEP + pilot.n_steps * density.cost)
        count = int(np.clip(2 * affordable, WINDOW, draws))
        return rerun(density, pilot, count, job.rng, places=NOWHERE)

    if setup.unsettled:
        pilot = again(pilot._replace(bimodal=_bimodal(job, setup, setup.unsettled)))
    elif is_quick and len(pilot.traces) < draws:
        pilot = again(pilot)
    if not pilot.effort.is_discontinuous and (is_quick or pilot.divergences > COMMON * draws):
        # Splines have straightened the funnels that they found, so a divergence is then no sign of one.
        has_funnel = pilot.divergences > 0 and not len(setup.transport.splines)
        # These only refine a proposal that works, so at the end of their budget it stands as it is.
        # Each may spend half of what is left for all ways and modes.
        budget = cost.first_budget(job.model) - job.refining.spent / 2
        with suppress(OverBudget), job.refining.running(), Meter(budget).running():
            pilot = _with_carried_effects(job, pilot, again, has_funnel)
            while pilot.divergences and pilot.effort.caution > 1 / _MOST_EFFORT:
                pilot = again(_with_smaller_steps(pilot))
    if setup.way.subsamples and proxy.n_merged < proxy.n_rows:
        # Repeating NUTS until it has forgotten its start costs less than a test for each repeat.
        affordable = cost.dearest_draw(job.model) / (STEP + pilot.evaluations * density.cost)
        repeats = int(np.clip(affordable, 1, min(repeats_needed(pilot), _MOST_EFFORT)))
        pilot = pilot._replace(effort=pilot.effort._replace(repeats=repeats))
    # The first draws stay, since the trust region was fitted to them.
    return setup._replace(pilot=pilot._replace(thetas=setup.pilot.thetas, phis=setup.pilot.phis))


def _unsettled(mode: Mode) -> Unsettled | None:
    discrete = mode.climber.discrete
    places = np.concatenate([mode.bimodal, discrete.places if discrete else mode.bimodal[:0]])
    if not len(places):
        return None
    refitted = np.unique(np.concatenate([mode.bimodal, *(discrete.linked if discrete else ())]))
    draws = mode.climber.draws[:, places]
    return Unsettled(places, draws, refitted[mode.climber.is_free[refitted]])


def _bimodal(job: Job, setup: Setup, unsettled: Unsettled) -> Bimodal:
    """An effect's steps are the longer differences between prior draws, and between other effects."""
    places, of_prior, rng = unsettled.places, unsettled.draws.T, job.rng
    others = rng.choice(setup.pilot.thetas[-1][places], (2, *of_prior.shape))
    steps = np.hstack([of_prior - np.roll(of_prior, 1, axis=1), others[0] - others[1]])
    steps = np.take_along_axis(steps, np.argsort(-abs(steps))[:, : of_prior.shape[1] // 2], 1)
    affordable = cost.MOMENT / SHORT_RUN / cost.of_gradient(job.model, setup.proxy.n_merged)
    return Bimodal(
        places, steps, int(min(len(places) // 2 + 1, max(affordable, cost.NUTS_GRADIENTS)))
    )


def _with_carried_effects(job: Job, pilot: Pilot, again: Rerun, has_funnel: bool) -> Pilot:
    """Give the slowest lone parameters moves that carry the effects, if they need them and gain."""
    watched, sizes = np.arange(job.d)[pilot.watched], job.model.parameters.sizes
    is_lone = sizes < FEWEST_EFFECTS
    before = correlations(pilot.traces) * is_lone[watched]
    if is_lone.all() or not is_lone[watched].any() or (before.max() < SLOW and not has_funnel):
        return pilot
    slowest = [k for k in np.argsort(-before) if is_lone[watched[k]]][:_MOST_CARRYING]
    effects, signs = np.flatnonzero(~is_lone), job.rng.choice([-1.0, 1.0], job.d)
    nudges = signs * abs(pilot.metric.colour(signs)).clip(NUDGE * pilot.thetas.std(axis=0)) + TINY
    funnel = Funnel(
        watched[slowest], pilot.traces[:, slowest], effects, pilot.centre, nudges[effects]
    )
    short = pilot.effort._replace(repeats=1, max_depth=min(pilot.effort.max_depth, _SHORT_DEPTH))
    other = pilot._replace(effort=short)
    for _ in range(cost.ROUNDS // 2):  # each run reaches further, and lends its draws to the next
        other = again(other._replace(funnel=funnel))
        funnel = funnel._replace(draws=np.vstack([funnel.draws[::2], other.traces[:, slowest]]))
        if correlations(other.traces)[slowest].max() < SLOW:
            break

    def price(run: Pilot) -> float:
        worst = correlations(run.traces)[slowest].max()
        return run.evaluations * correlation_time(worst, len(run.traces))

    gains = price(other) < price(pilot) or pilot.divergences > 0
    return other._replace(funnel=funnel) if gains else pilot


def _with_smaller_steps(pilot: Pilot) -> Pilot:
    """Halve the steps, and allow twice as many."""
    caution, depth = pilot.effort.caution / 2, min(pilot.effort.max_depth + 1, MAX_DEPTH)
    return pilot._replace(effort=pilot.effort._replace(caution=caution, max_depth=depth))
