"""Change the sampler where a pilot is near a normal, diverges or mixes slowly, once for all chains."""

from contextlib import suppress

import numpy as np

from pymc_tall._meter import STEP, Meter, OverBudget
from pymc_tall.fit import cost
from pymc_tall.fit.job import FEWEST_DRAWS, Job
from pymc_tall.fit.pilot import SHORT_RUN, WINDOW, Pilot, repeats_needed, rerun
from pymc_tall.fit.probing import NOWHERE, spaced
from pymc_tall.fit.result import Setup, Unsettled
from pymc_tall.fit.search.mode import Mode
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.propose.autoregressive import (
    Autoregressive,
    FittedNormal,
    fits_the_tails,
    fitted_normal,
)
from pymc_tall.kernels.propose.metric import LARGEST_BLOCK, DenseMetric
from pymc_tall.kernels.propose.moves import Bimodal
from pymc_tall.kernels.propose.nuts import MAX_DEPTH
from pymc_tall.kernels.propose.split_hmc import SplitOrNuts

_MOST_EFFORT = 8  # times the gradients, for smaller steps or for repeats: more would seem a hang
_SLIGHT = 0.2  # a widening for residuals that reject one move in twenty; see ``choose_power``
COMMON = 0.02  # of the draws diverge, if that is worth dear gradients to mend


def tuned(job: Job, mode: Mode, setup: Setup) -> Setup:
    """Return ``setup`` with the Hamiltonian proposal that its chains should use."""
    pilot, proxy, setup = setup.pilot, setup.proxy, setup._replace(unsettled=_unsettled(mode))
    if not job.needs.hamiltonian:
        return setup
    setup = setup._replace(power=setup.way.power(setup, np.random.default_rng(0)))
    if pilot.discrete or not len(pilot.traces):  # a metric fits one value of discrete ones only
        return setup
    job.report("tuning the proposal")
    is_quick = cost.is_quick(proxy.n_merged, proxy.n_rows)
    density, draws = setup.density(), FEWEST_DRAWS if is_quick else WINDOW
    normal = _normal(job, setup, density, some := spaced(pilot.thetas, max(SHORT_RUN, 2 * job.d)))
    is_skewed = (1 - setup.power) * job.d**0.5 > _SLIGHT  # by the rows' residuals
    if normal and not is_skewed and fits_the_tails(density, some, normal):
        return setup._replace(pilot=pilot._replace(sampler=Autoregressive, normal=normal))

    def again(pilot: Pilot) -> Pilot:
        """Make enough draws to see 1% of them diverge; or 5%, if trajectories are dear."""
        affordable = cost.MOMENT / (STEP + pilot.n_steps * density.cost)
        count = int(np.clip(2 * affordable, WINDOW, draws))
        return rerun(density, pilot, count, job.rng, places=NOWHERE)

    if setup.unsettled:
        pilot = again(pilot._replace(bimodal=_bimodal(job, setup, setup.unsettled)))
    elif is_quick and len(pilot.traces) < draws:
        pilot = again(pilot)
    if normal and (split := _with_split(job, density, pilot._replace(normal=normal), draws)):
        pilot = split
    elif not pilot.effort.is_discontinuous and (is_quick or pilot.divergences > COMMON * draws):
        # This only refines a proposal that works, so at the end of its budget that stands as it is.
        # It may spend half of what is left for all ways and modes.
        budget = cost.first_budget(job.model) - job.refining.spent / 2
        with suppress(OverBudget), job.refining.running(), Meter(budget).running():
            while pilot.divergences and pilot.effort.caution > 1 / _MOST_EFFORT:
                pilot = again(_with_smaller_steps(pilot))
    if setup.way.subsamples and proxy.n_merged < proxy.n_rows:
        # Repeating NUTS until it has forgotten its start costs less than a test for each repeat.
        affordable = cost.dearest_draw(job.model) / (STEP + pilot.evaluations * density.cost)
        repeats = int(np.clip(affordable, 1, min(repeats_needed(pilot), _MOST_EFFORT)))
        pilot = pilot._replace(effort=pilot.effort._replace(repeats=repeats))
    # The first draws stay, since the trust region was fitted to them.
    return setup._replace(pilot=pilot._replace(thetas=setup.pilot.thetas, phis=setup.pilot.phis))


def _normal(job: Job, setup: Setup, density: Density, draws: np.ndarray) -> FittedNormal | None:
    """Fit a normal for moves that are quicker than NUTS's, if chains begin in it and move all of θ."""
    pilot, is_alone = setup.pilot, job.needs.recentre and not setup.unsettled
    if not is_alone or setup.origin or job.needs.nuts or pilot.divergences:
        return None
    if job.d > LARGEST_BLOCK or not isinstance(pilot.metric, DenseMetric):  # split HMC has its own
        return None
    return fitted_normal(density, draws, pilot.metric)


def _with_split(job: Job, density: Density, pilot: Pilot, draws: int) -> Pilot | None:
    """Return a pilot of split HMC, if NUTS has met no trouble, and one step forgets its start."""
    if pilot.divergences or pilot.effort.is_discontinuous:
        return None
    # Python calls each gradient of split HMC, but such a draw is worth about two of NUTS's.
    of_nuts = STEP + repeats_needed(pilot) * pilot.n_steps * density.cost
    if of_nuts < cost.SPLIT_GRADIENTS * (STEP / 2 + density.cost):
        return None
    pilot = pilot._replace(sampler=SplitOrNuts)
    for count in sorted({WINDOW, draws}):  # most that fail do so soon
        pilot = rerun(density, pilot, count, job.rng, places=NOWHERE)
        if pilot.divergences or repeats_needed(pilot) > 1:
            return None
    return pilot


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
    tries = min(len(places) // 2 + 1, max(affordable, cost.NUTS_GRADIENTS))
    return Bimodal(places, steps, int(tries))


def _with_smaller_steps(pilot: Pilot) -> Pilot:
    """Halve the steps, and allow twice as many."""
    caution, depth = pilot.effort.caution / 2, min(pilot.effort.max_depth + 1, MAX_DEPTH)
    return pilot._replace(effort=pilot.effort._replace(caution=caution, max_depth=depth))
