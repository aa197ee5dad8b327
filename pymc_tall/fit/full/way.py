"""Set-up for chains that read all rows at each gradient, or all the rows of small groups.

Chains run exact Hamiltonian Monte Carlo, in coordinates where few gradients make a draw.
"""

import math
from collections.abc import Iterator

import numpy as np

from pymc_tall.fit import cost
from pymc_tall.fit.effects.local import find_local, fit_local
from pymc_tall.fit.effects.structure import Structure
from pymc_tall.fit.effects.target import Target
from pymc_tall.fit.full.pilot import run_split
from pymc_tall.fit.full.rows import gathered, in_small_groups
from pymc_tall.fit.full.start import Start, find_start
from pymc_tall.fit.job import Job
from pymc_tall.fit.pilot import begin, run_nuts
from pymc_tall.fit.result import Forecast, Rivals, Setup, Way
from pymc_tall.fit.search.identification import check_conditioning
from pymc_tall.fit.search.mode import Mode
from pymc_tall.fit.taylor.misfits import light_tailed
from pymc_tall.kernels.accept.decision import Test
from pymc_tall.kernels.density import Polynomial
from pymc_tall.kernels.exact_rows import ExactRows
from pymc_tall.kernels.propose.proposal import NoUTurn
from pymc_tall.kernels.transport import UNCHANGED
from pymc_tall.proxy.expansion import Expansion
from pymc_tall.proxy.kinds import NO_PROXY, QUADRATIC
from pymc_tall.proxy.proxy import Proxy
from pymc_tall.proxy.region import Region
from pymc_tall.proxy.survey import survey, widened

# Up to this many parameters, NUTS with a dense metric takes few steps, and copes with any shape.
_MOST_FOR_NUTS = 60


class _OnRows(Way):
    subsamples = False

    def tuning_draws(self, setup: Setup) -> float:
        """Set-up has tuned the proposal, unless its pilot mixed slowly and may not have arrived."""
        pilot = setup.pilot
        if pilot.effort.repeats > 1 or pilot.effort.turns > 1 or pilot.funnel or pilot.leaps:
            return math.inf
        return 200 if pilot.sampler is NoUTurn else 30  # two windows for the steps a draw; or none


def _needs_nuts(job: Job, mode: Mode) -> bool:
    """Split HMC needs one Gaussian that fits the whole mode, and all parameters to be its own."""
    if job.d <= _MOST_FOR_NUTS or not job.needs.recentre or len(mode.leaping):
        return True
    return 2 * int(np.sum(find_local(job))) > job.d  # local scales are far from Gaussian


def _start(mode: Mode) -> np.ndarray:
    return mode.climber.possible if mode.near is None else mode.peak.theta


class FullPasses(_OnRows):
    """Exact Hamiltonian Monte Carlo on all rows."""

    name, summary = "full", "full passes"

    def attempt(self, job: Job, mode: Mode, rivals: Rivals) -> Iterator[Forecast]:
        if not job.model.n_rows or not job.fits_in_memory:
            yield Forecast(np.inf, obstacle="Full passes need a sum over rows that fit in memory.")
        yield Forecast(cost.of_step(cost.SPLIT_GRADIENTS, job.model.n_rows, job.d))
        model, size = job.model, len(job.is_dense)
        positions = [np.arange(term.rows.n) for term in model.terms]
        if with_nuts := _needs_nuts(job, mode):
            check_conditioning(model, mode.peak, job.is_dense)
        theta, exact = mode.peak.theta if with_nuts else _start(mode), gathered(job, positions)
        region, nothing = Region.point(np.zeros(size)), Expansion.zero(size)
        proxy = Proxy(
            model.terms, job.likelihood.tempering, NO_PROXY, region, nothing, exact, positions
        )
        target, transport = Target(job, exact, proxy.polynomial), UNCHANGED
        if job.needs.recentre and not len(mode.leaping):
            structure = Structure(job)
            start = Start.cold(target, structure, theta, job.rng)
            if structure.variables or not with_nuts:
                start = find_start(target, structure, start, job.rng, job.report)
            theta, transport = start.draw, start.transport
            if with_nuts:
                transport = transport._replace(local=fit_local(job, mode, structure.local))
        if with_nuts:
            job.report("running a pilot on all rows")
            density = target.density(transport)
            first = begin(
                density, model.base.from_model(transport, theta), job.rng, mode.climber.discrete
            )
            pilot = run_nuts(density, first, 100, job.rng)  # it only supplies starts
            job.count_sweeps(pilot.evaluations * target.n_rows)
        else:
            transport, pilot = run_split(target, structure, start, np.empty(0, int))
        yield Forecast(0.0, Setup(self, model, proxy, pilot, transport), is_ready=True)

    def test(self, own: Test) -> None:
        return None


class SmallGroups(_OnRows):
    """The rows of small groups are read at every gradient, and a Taylor proxy stands for the rest."""

    name = "groups"
    summary = "the rows of small groups at every gradient, and a proxy for the rest"

    def attempt(self, job: Job, mode: Mode, rivals: Rivals) -> Iterator[Forecast]:
        no_gain = Forecast(
            np.inf, obstacle="The rows do not divide into small groups and a long rest."
        )
        if _needs_nuts(job, mode) or not job.fits_in_memory:
            yield no_gain
        yield Forecast(0.0 if job.why_rows_are_few() else np.inf)
        theta, (positions, is_small) = _start(mode), in_small_groups(job)
        # Beyond a quarter of the rows, a proxy for the rest saves less than its test costs.
        if sum(map(len, positions)) > job.model.n_rows / 4 or is_small.all():
            yield no_gain
        structure, places = Structure(job), np.flatnonzero(~is_small)
        if not (settled := _newton(job, structure, theta, gathered(job, positions), positions)):
            yield no_gain
            return
        target, start = settled
        transport, pilot = run_split(target, structure, start, places)
        job.report("bounding the rows")
        region = Region.around(pilot.phis, job.is_dense[places], job.escape, 1.0)
        region = widened(job.likelihood, region.within(target.polynomial.anchor, places), QUADRATIC)
        proxy = survey(job.likelihood, region, QUADRATIC, positions)
        if light_tailed(proxy, pilot.phis, job.rng, places).any():
            yield no_gain
        yield Forecast(0.0, Setup(self, job.model, proxy, pilot, transport), is_ready=True)


def _newton(
    job: Job,
    structure: Structure,
    theta: np.ndarray,
    exact: list[ExactRows],
    positions: list[np.ndarray],
) -> tuple[Target, Start] | None:
    """Fit the groups beside a subsample of the other rows, and then beside their expansions."""
    model, likelihood = job.model, job.likelihood
    target = Target(job, exact, Polynomial.zero(len(job.is_dense)))
    for term, rows in zip(model.terms, positions):
        some = job.rng.integers(term.rows.n, size=4000)  # enough to start Newton's method
        some = np.setdiff1d(some, rows)
        if len(some):
            counts = np.full(
                len(some), likelihood.tempering * (term.rows.n - len(rows)) / len(some)
            )
            target.exact.append((term, term.as_exact(term.batch(term.rows.take(some)), counts)))
    start = Start.cold(target, structure, theta, job.rng)
    start = find_start(target, structure, start, job.rng, job.report)
    for _ in range(6):  # Newton's method needs three or four
        anchor = model.coefficients(start.centre[None])[0]
        expansion = likelihood.expansion(anchor, positions)
        target = Target(job, exact, expansion.polynomial(anchor))
        start = find_start(target, structure, start, job.rng, job.report)
        step = model.coefficients(start.centre[None])[0] - anchor
        one_sd_each = np.count_nonzero(expansion.spread)
        if abs(step @ (expansion.hessian @ step)) < one_sd_each:
            return target, start
    return None
