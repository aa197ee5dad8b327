"""Run a pilot on a proxy, and mend the proxy if the pilot goes where it is wrong."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_tall.fit.feasible import feasible
from pymc_tall.fit.misfits import gross_misfits
from pymc_tall.fit.mode import Hints
from pymc_tall.fit.pilot import Pilot, begin, run_pilot
from pymc_tall.fit.result import Setup
from pymc_tall.kernels.density import proxy as polynomial_at
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.model.split import Split
from pymc_tall.proxy.likelihood import Likelihood
from pymc_tall.proxy.region import Region
from pymc_tall.proxy.survey import merge
from pymc_tall.rows.memory import MOST_FETCHED, MemoryRows

_MOST_ATTEMPTS = 7  # by then the damping holds any pilot
_FIRST_DAMPING, _DAMPING_GROWTH = 0.01, 100  # from hardly felt to overwhelming in three steps
_MOST_MISFITS = 2000  # more rows than this are a sign of a poor anchor, not of poor rows
# A pilot's draws: enough to whiten the dense coefficients, and to see a few hundred groups correlate.
_FEWEST_DRAWS, _MOST_DRAWS, _DRAWS_A_DENSE, _DRAWS_A_GROUP = 400, 4000, 20, 4
# Leaving the trust region costs a pass. It may cost this many rows a draw, and be this frequent.
_ESCAPE_ROWS, _MOST_ESCAPES = 30, 0.003


class NoProxyError(RuntimeError):
    """Every pilot went astray, or a proxy would stand for few of the rows."""


class Needs(NamedTuple):
    """What a method asks of set-up."""

    taylor: bool = True  # a proxy
    cubic: bool = True  # with a cubic for indexed coefficients
    bounds: bool = True  # bounds and exact rows
    recentre: bool = True  # chains may use other coordinates than the model's
    full_passes: bool = False  # chains may read all rows at each gradient, where that is cheaper


class Job(NamedTuple):
    """What all stages are given."""

    model: Split
    needs: Needs
    likelihood: Likelihood
    is_dense: np.ndarray  # for each coefficient
    rng: np.random.Generator
    report: Callable[[str], None]
    hints: Hints = Hints()

    @classmethod
    def of(
        cls,
        model: Split,
        needs: Needs,
        temperature: float = 1.0,
        report: Callable = lambda stage: None,
    ) -> "Job":
        """Return the job of setting up ``model``."""
        is_dense = np.full(model.base.n_coefficients, not model.terms)
        for term in model.terms:
            is_dense[term.design.dense[:, 2]] = True
        likelihood = Likelihood(model, 1 / temperature)
        return cls(model, needs, likelihood, is_dense, np.random.default_rng(0), report)

    @property
    def may_read_all(self) -> bool:
        """Whether the method allows full passes, and the rows fit in memory."""
        remote = (term for term in self.model.terms if not isinstance(term.rows, MemoryRows))
        return self.needs.full_passes and sum(t.bytes_in_memory for t in remote) <= MOST_FETCHED

    @property
    def draws(self) -> int:
        """The draws of a pilot."""
        size = len(self.is_dense)
        wanted = max(
            _DRAWS_A_DENSE * self.is_dense.sum(), _DRAWS_A_GROUP * size * (size <= _FEWEST_DRAWS)
        )
        return int(np.clip(wanted, _FEWEST_DRAWS, _MOST_DRAWS))

    @property
    def escape(self) -> float:
        """The chance with which a draw may fall outside the trust region."""
        return min(_MOST_ESCAPES, _ESCAPE_ROWS / max(self.model.n_rows, 1))

    @property
    def small_error(self) -> float:
        """An error in the log-density, spread over the coefficients, that hardly moves any."""
        return 1 + 0.02 * len(self.is_dense)

    @property
    def gross_error(self) -> float:
        """An error that no posterior near the proxy's could give."""
        return 100 + 10 * len(self.is_dense)


def explore(job: Job, setup: Setup, trusted: Pilot | None = None) -> tuple[Setup, float]:
    """Return ``setup`` with a new pilot, and the proxy's error at its mean.

    The proxy is known to be right at the mean of the ``trusted`` pilot: by default, the last.
    """
    trusted = trusted or setup.fit.pilot
    for _ in range(_MOST_ATTEMPTS):
        job.report("running a pilot on the proxy")
        density, old = setup.density(), setup.fit.pilot
        possible = (theta for theta in old.thetas[::-1] if State.at(density, theta).logp > -np.inf)
        if (start := next(possible, None)) is None:  # new exact rows rule all its draws out
            near = setup.fit.to_model(old.thetas[-1])
            start = setup.fit.from_model(feasible(job.model, job.likelihood, near, job.rng))
        if not np.array_equal(start, old.thetas[-1]):
            old = begin(density, start, job.rng, old.discrete)
        new = _with_rare_values(job, setup, run_pilot(density, old, job.draws, job.rng))
        error = _error_at(job, setup, new.phis.mean(axis=0), trusted.phis.mean(axis=0))
        if error < job.gross_error or _climbed(job, setup, old, new):
            return setup.with_pilot(new), error
        # The proxy is improper, or blind to a wall.
        setup = without_misfits(job, setup, new, error) or _restrained(setup)
    raise NoProxyError(
        "Set-up found no proxy that fits this posterior: every pilot run strayed from the rows' "
        "likelihood. Check that every parameter has a proper prior, or use ExactMH with its defaults."
    )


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
    return setup.with_pilot(begin(setup.density(), setup.fit.from_model(theta), job.rng))


def expanded_at(job: Job, setup: Setup, anchor: np.ndarray) -> Setup:
    """Move the anchor of a proxy that has not been surveyed."""
    expansion = job.likelihood.expansion(anchor, setup.proxy.exact_positions)
    return setup._replace(
        proxy=replace(setup.proxy, region=Region.point(anchor), expansion=expansion, damping=0.0)
    )


def without_misfits(job: Job, setup: Setup, pilot: Pilot, error: float) -> Setup | None:
    """Before a survey, make the rows exact that are to blame for an error, if they are few."""
    proxy, some = setup.proxy, pilot.phis[:: len(pilot.phis) // 4]
    if not job.needs.bounds or proxy.region.limits.any():
        return None
    misfits = gross_misfits(job.likelihood, proxy.region.anchor, some, error)
    positions, exact = list(map(np.union1d, proxy.exact_positions, misfits)), []
    if not proxy.n_exact < sum(map(len, positions)) <= _MOST_MISFITS:
        return None
    for term, rows in zip(proxy.terms, positions):
        fetched = term.batch(term.rows.take(np.append(rows, 0)))  # never an empty fetch
        job.likelihood.passes += not isinstance(term.rows, MemoryRows)  # they lie in any block
        batch, counts = merge([fetched.select(np.arange(len(rows)))])
        exact.append(term.as_exact(batch, proxy.tempering * counts))
    proxy = replace(proxy, exact=exact, exact_positions=positions)
    return expanded_at(job, setup._replace(proxy=proxy), proxy.region.anchor)


def _restrained(setup: Setup) -> Setup:
    """Keep the next pilot from running off: hide the cubic from it, or else damp the proxy."""
    proxy, precision = setup.proxy, setup.proxy.region.least_precision
    if precision.any():
        proxy = replace(proxy, region=replace(proxy.region, least_precision=0 * precision))
    else:
        proxy = replace(proxy, damping=max(_DAMPING_GROWTH * proxy.damping, _FIRST_DAMPING))
    return setup._replace(proxy=proxy)


def _error_at(job: Job, setup: Setup, phi: np.ndarray, trusted: np.ndarray) -> float:
    """Return the proxy less the truth at φ. Within a fifth of an sd of a trusted point, 0."""
    proxy, step = setup.proxy, phi - trusted
    is_near = abs(step @ (proxy.expansion.hessian @ step)) < 1 + 0.05 * len(phi)
    if (
        is_near and abs(step @ proxy.expansion.gradient) < job.gross_error
    ):  # a line has no curvature
        return 0.0
    claimed = proxy.expansion.value + polynomial_at(proxy.polynomial, phi, np.empty(len(phi)))[0]
    return claimed + proxy.exact_total(phi) - job.likelihood.totals(phi)[0]


def _climbed(job: Job, setup: Setup, old: Pilot, new: Pilot) -> bool:
    """Say whether the true density is higher where the new pilot ended."""
    ends = (setup.fit.to_model(pilot.thetas[-1]) for pilot in (old, new))
    bases = [State.at(job.model.base.prior, theta).logp for theta in ends]
    before, after = job.likelihood.totals(old.phis[-1], new.phis[-1]) + bases
    return bool(after > before)
