"""Set-up for chains that read all rows at each gradient, or all the rows of small groups.

Chains run exact Hamiltonian Monte Carlo, in coordinates where few gradients make a draw.
"""

from dataclasses import replace

import numpy as np

from pymc_tall.fit.explore import Job
from pymc_tall.fit.groups.rows import gathered, in_small_groups
from pymc_tall.fit.groups.start import Start, Target, find_start, refitted
from pymc_tall.fit.groups.structure import Structure
from pymc_tall.fit.groups.tuning import Tuner
from pymc_tall.fit.identification import check_proper
from pymc_tall.fit.misfits import light_tailed
from pymc_tall.fit.mode import Modes, ModeSearch
from pymc_tall.fit.pilot import Pilot, begin, run_pilot
from pymc_tall.fit.result import Fit, Setup
from pymc_tall.fit.setup import find_mode
from pymc_tall.kernels.density import Polynomial
from pymc_tall.kernels.exact_rows import ExactRows
from pymc_tall.kernels.propose.discrete import Discrete
from pymc_tall.kernels.recentring import UNCHANGED
from pymc_tall.proxy.expansion import Expansion
from pymc_tall.proxy.kinds import NO_PROXY, QUADRATIC
from pymc_tall.proxy.proxy import Proxy
from pymc_tall.proxy.region import Region
from pymc_tall.proxy.survey import survey, widened

# Up to this many parameters, NUTS with a dense metric takes few steps, and copes with any shape.
_MOST_FOR_NUTS = 60
_NUTS_DRAWS = 100  # of its pilot, which only supplies starts
_MOST_EXACT = 0.25  # of the rows; beyond it, a proxy for the rest saves less than its test costs
_SUBSAMPLE = 4000  # rows of each term that stand for the rest until there is a proxy
_MOST_PILOTS, _STRAYED = 3, 6.0  # a pilot that ends so many sds from its start needs a new basis
_MOST_EXPANSIONS = 6  # Newton's method needs three or four


def on_groups(job: Job, reason: str, may_mix: bool = True) -> Setup:
    """Set up chains that read all rows; or, if ``may_mix``, leave to a proxy those that it fits."""
    model = job.model
    few = len(model.parameters.initial) <= _MOST_FOR_NUTS
    if few or not job.needs.recentre:
        found = find_mode(job).fit
        theta, others = found.pilot.thetas[0], found.other_modes
    else:
        job.report("checking the rows")
        search = ModeSearch(model, job.likelihood, job.rng)
        theta, others = search.feasible(), Modes()
        check_proper(model, job.likelihood, theta, search.subsample)
    if job.needs.recentre:
        job.report("finding the groups")
        structure = Structure(model, job.is_dense, job.rng)
        setup = _mixed(job, structure, theta) if may_mix and not few else None
        setup = setup or _all_rows(job, structure, theta, few)
    else:
        setup = _all_rows(job, None, theta, True, found.pilot.discrete)
    way = f"full passes: {reason}"
    if setup.proxy.n_exact < model.n_rows:
        way = f"the rows of small groups at every gradient, and a proxy for the rest: {reason}"
    fit = setup.fit._replace(way=way, passes=job.likelihood.passes, other_modes=others)
    return setup._replace(fit=fit)


def _all_rows(
    job: Job,
    structure: Structure | None,
    theta: np.ndarray,
    few: bool,
    discrete: Discrete | None = None,
) -> Setup:
    """With ``few``, chains run NUTS. With no ``structure``, they keep the model's coordinates."""
    model, size = job.model, len(job.is_dense)
    positions = [np.arange(term.rows.n) for term in model.terms]
    exact, nothing = gathered(job, positions), Expansion.zero(size)
    proxy = Proxy(
        model.terms,
        job.likelihood.tempering,
        NO_PROXY,
        Region.point(np.zeros(size)),
        nothing,
        exact,
        positions,
    )
    target = _target(job, exact, proxy.polynomial)
    recentring = UNCHANGED
    if structure:
        start = Start.cold(target, structure, theta, job.rng)
        if structure.families or not few:
            start = find_start(target, structure, start, job.rng, job.report)
        theta, recentring = start.draw, start.recentring
    if structure and not few:
        start, pilot = _pilot(job, target, structure, start, np.empty(0, int), 0)
        recentring = start.recentring
    else:
        job.report("running a pilot on all rows")
        density = target.density(recentring).density
        first = begin(density, recentring.from_model(theta), job.rng, discrete)
        pilot = run_pilot(density, first, _NUTS_DRAWS, job.rng)
        target.rows_read += pilot.evaluations * target.n_rows
    _count(job, target)
    return Setup(model, proxy, Fit(pilot, recentring))


def _mixed(job: Job, structure: Structure, theta: np.ndarray) -> Setup | None:
    """Return None if the rows of small groups are many, or a proxy does not fit the others."""
    positions, is_small = in_small_groups(job)
    if sum(map(len, positions)) > _MOST_EXACT * job.model.n_rows:
        return None
    exact, places = gathered(job, positions), np.flatnonzero(~is_small)
    if not len(places) or not (settled := _newton(job, structure, theta, exact, positions)):
        return None
    target, start = settled
    start, pilot = _pilot(job, target, structure, start, places, job.draws)
    _count(job, target)
    job.report("bounding the rows")
    region = Region.around(pilot.phis, job.is_dense[places], job.escape, 1.0)
    region = widened(job.likelihood, region.within(target.polynomial.anchor, places), QUADRATIC)
    proxy = survey(job.likelihood, region, QUADRATIC, positions)
    if light_tailed(proxy, pilot.phis, job.rng, places).any():
        return None
    return Setup(job.model, proxy, Fit(pilot, start.recentring))


def _newton(
    job: Job,
    structure: Structure,
    theta: np.ndarray,
    exact: list[ExactRows],
    positions: list[np.ndarray],
) -> tuple[Target, Start] | None:
    """Fit the groups beside a subsample of the other rows, and then beside their expansions."""
    model, likelihood = job.model, job.likelihood
    target = _target(job, exact, Polynomial.zero(len(job.is_dense)))
    for term, rows in zip(model.terms, positions):
        some = np.setdiff1d(job.rng.integers(term.rows.n, size=_SUBSAMPLE), rows)
        if len(some):
            counts = np.full(
                len(some), likelihood.tempering * (term.rows.n - len(rows)) / len(some)
            )
            target.exact.append((term, term.as_exact(term.batch(term.rows.take(some)), counts)))
    start = Start.cold(target, structure, theta, job.rng)
    start = find_start(target, structure, start, job.rng, job.report)
    for _ in range(_MOST_EXPANSIONS):
        anchor = model.coefficients(start.centre[None])[0]
        expansion = likelihood.expansion(anchor, positions)
        target = replace(
            _target(job, exact, expansion.polynomial(anchor)), rows_read=target.rows_read
        )
        start = find_start(target, structure, start, job.rng, job.report)
        step = model.coefficients(start.centre[None])[0] - anchor
        if abs(step @ (expansion.hessian @ step)) < np.count_nonzero(
            expansion.spread
        ):  # an sd each
            return target, start
    return None


def _target(job: Job, exact: list[ExactRows], polynomial: Polynomial) -> Target:
    return Target(job.model, list(zip(job.model.terms, exact)), polynomial)


def _count(job: Job, target: Target) -> None:
    job.likelihood.passes += target.rows_read / job.model.n_rows


def _pilot(
    job: Job, target: Target, structure: Structure, start: Start, places: np.ndarray, draws: int
) -> tuple[Start, Pilot]:
    """Tune split HMC. The pilot keeps at least ``draws`` of φ[places]."""
    for left in reversed(range(_MOST_PILOTS)):
        assert start.basis
        recentring, basis = start.recentring, start.basis
        with target.density(recentring) as density:
            tuner = Tuner(density, basis, recentring.from_model(start.draw), job.rng, job.report)
            tuner.arrive()
            moves = np.linalg.solve(basis.dense, (tuner.basis.centre - basis.centre)[basis.shared])
            pilot = (
                None if left and np.any(np.abs(moves) > _STRAYED) else tuner.finish(places, draws)
            )
        target.count(density)
        if pilot:
            return start, pilot
        # The start was biased, as under a prior that ties effects to their neighbours.
        draw = recentring.to_model(tuner.state.theta)
        start = start._replace(centre=recentring.to_model(tuner.basis.centre), draw=draw)
        start = refitted(target, structure, start, job.rng)._replace(draw=draw)
    raise AssertionError("the last pilot is always finished")
