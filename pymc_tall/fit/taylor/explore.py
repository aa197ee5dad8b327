"""Run a pilot on a proxy, and mend the proxy if the pilot goes where it is wrong."""

from dataclasses import replace

import numpy as np

from pymc_tall._errors import NotTallError
from pymc_tall.fit.cost import ROUNDS
from pymc_tall.fit.job import FEWEST_DRAWS, Job
from pymc_tall.fit.pilot import SHORT_RUN, Pilot, begin, extended, run_nuts
from pymc_tall.fit.probing import FEW_PROBES, spaced
from pymc_tall.fit.result import Setup
from pymc_tall.fit.search.feasible import feasible
from pymc_tall.fit.taylor.misfits import gross_misfits
from pymc_tall.kernels.density import proxy as polynomial_at
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.proxy.region import Region
from pymc_tall.proxy.survey import merge

_NEAR = 0.2  # sds in each coefficient: as near as a pilot's mean comes to the true one
_GROSS = 10  # in the log-density, for each coefficient and for ten more
_STIFFER = 100  # times, for each damping: from hardly felt to overwhelming in three steps
_MOST_MISFITS = 2000  # more rows than this are a sign of a poor anchor, not of poor rows


class Strayed(NotTallError):
    """Every pilot went where the proxy is wrong."""


def small_error(job: Job) -> float:
    """Return an error in the log-density, spread over the coefficients, that hardly moves any."""
    return 1 + _NEAR**2 / 2 * len(job.is_dense)


def gross_error(job: Job) -> float:
    """Return an error that no posterior near the proxy's could give."""
    return _GROSS * (_GROSS + len(job.is_dense))


def explore(
    job: Job, setup: Setup, trusted: Pilot | None = None, is_rough: bool = False
) -> tuple[Setup, float]:
    """Return ``setup`` with a new pilot, and the proxy's error at its mean.

    The proxy is known to be right at the mean of the ``trusted`` pilot: by default, the last.
    """
    trusted = trusted or setup.pilot
    for _ in range(ROUNDS):  # by then the damping holds any pilot
        job.report("running a pilot on the proxy")
        density, old = setup.density(), setup.pilot
        possible = (theta for theta in old.thetas[::-1] if State.at(density, theta).logp > -np.inf)
        if (start := next(possible, None)) is None:  # new direct rows rule all its draws out
            near = setup.to_model(old.thetas[-1])
            start = setup.from_model(feasible(job.model, job.likelihood, near, job.rng))
        if not np.array_equal(start, old.thetas[-1]):
            old = begin(density, start, job.rng, old.discrete)
        pilot = run_nuts(density, old, SHORT_RUN if is_rough else FEWEST_DRAWS, job.rng, is_rough)
        new = _with_rare_values(job, setup, pilot)
        error = _error_at(job, setup, new.phis.mean(axis=0), trusted.phis.mean(axis=0))
        if error < gross_error(job) or _climbed(job, setup, old, new):
            return setup._replace(pilot=new), error
        # The proxy is improper, or blind to a wall.
        setup = without_misfits(job, setup, new, error) or _restrained(setup)
    raise Strayed(
        "Set-up found no proxy that fits this posterior: every pilot run strayed from the rows' "
        "likelihood. Check that every parameter has a proper prior, or use ExactMH with its defaults."
    )


def with_all_draws(job: Job, setup: Setup) -> Setup:
    """A short pilot can check a proxy or a region. To fit a region, it must go on."""
    old = setup.pilot
    new = extended(setup.density(), old, job.draws, job.rng)
    phis = np.vstack([old.phis, _with_rare_values(job, setup, new).phis[len(old.phis) :]])
    return setup._replace(pilot=new._replace(phis=phis))


def _with_rare_values(job: Job, setup: Setup, pilot: Pilot) -> Pilot:
    """Blur each coefficient that a discrete parameter moves, by the sd that the rows give it.

    A pilot may never include some predictor. Each rare draw that does would then cost a pass.
    """
    if (discrete := pilot.discrete) is None:
        return pilot
    ends = np.tile(pilot.thetas[-1], (2, 1))
    ends[:, discrete.places] = discrete.lowest, discrete.highest
    phis = job.model.coefficients(ends)
    curvature = np.abs(setup.proxy.expansion.hessian.diagonal()) * (phis[0] != phis[1])
    sd = np.where(curvature > 0, curvature, np.inf) ** -0.5
    return pilot._replace(phis=job.rng.normal(pilot.phis, sd))


def afresh(job: Job, setup: Setup, theta: np.ndarray) -> Setup:
    """Forget the pilot, and begin another at a θ in the model's own coordinates."""
    return setup._replace(pilot=begin(setup.density(), setup.from_model(theta), job.rng))


def expanded_at(job: Job, setup: Setup, anchor: np.ndarray) -> Setup:
    """Move the anchor of a proxy that has not been surveyed."""
    expansion = job.likelihood.expansion(anchor, setup.proxy.direct_positions)
    proxy = replace(setup.proxy, region=Region.point(anchor), expansion=expansion, damping=0.0)
    return setup._replace(proxy=proxy)


def without_misfits(job: Job, setup: Setup, pilot: Pilot, error: float) -> Setup | None:
    """Before a survey, make the rows direct that are to blame for an error, if they are few."""
    proxy, some = setup.proxy, spaced(pilot.phis, FEW_PROBES)
    if not job.needs.bounds or proxy.region.limits.any():
        return None
    misfits = gross_misfits(job.likelihood, proxy.region.anchor, some, error)
    positions, direct = list(map(np.union1d, proxy.direct_positions, misfits)), []
    if not proxy.n_direct < sum(map(len, positions)) <= _MOST_MISFITS:
        return None
    for term, rows in zip(proxy.terms, positions):
        fetched = term.batch(term.rows.take(np.append(rows, 0)))  # never an empty fetch
        batch, counts = merge([fetched.select(np.arange(len(rows)))])
        direct.append(term.as_direct(batch, proxy.tempering * counts))
    proxy = replace(proxy, direct=direct, direct_positions=positions)
    return expanded_at(job, setup._replace(proxy=proxy), proxy.region.anchor)


def _restrained(setup: Setup) -> Setup:
    """Keep the next pilot from running off: hide the cubic from it, or else damp the proxy."""
    proxy, precision = setup.proxy, setup.proxy.region.least_precision
    if precision.any():
        proxy = replace(proxy, region=replace(proxy.region, least_precision=0 * precision))
    else:
        proxy = replace(proxy, damping=max(_STIFFER * proxy.damping, 1 / _STIFFER))
    return setup._replace(proxy=proxy)


def _error_at(job: Job, setup: Setup, phi: np.ndarray, trusted: np.ndarray) -> float:
    """Return the proxy less the truth at φ. Near a trusted point, 0."""
    proxy, step = setup.proxy, phi - trusted
    is_near = abs(step @ (proxy.expansion.hessian @ step)) < 1 + _NEAR**2 * len(phi)
    rise = abs(step @ proxy.expansion.gradient)  # along a line, which has no curvature
    if is_near and rise < gross_error(job):
        return 0.0
    claimed = proxy.expansion.value + polynomial_at(proxy.polynomial, phi, np.empty(len(phi)))[0]
    return claimed + proxy.direct_total(phi) - job.likelihood.totals(phi)[0]


def _climbed(job: Job, setup: Setup, old: Pilot, new: Pilot) -> bool:
    """Say whether the true density is higher where the new pilot ended."""
    ends = (setup.to_model(pilot.thetas[-1]) for pilot in (old, new))
    bases = [State.at(job.model.base.prior, theta).logp for theta in ends]
    before, after = job.likelihood.totals(old.phis[-1], new.phis[-1]) + bases
    return bool(after > before)
