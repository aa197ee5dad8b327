"""Set up a Taylor proxy, in stages. Each takes a ``Setup`` and returns a better one."""

from collections.abc import Generator, Iterator
from dataclasses import replace

import numpy as np

from pymc_tall.fit import cost
from pymc_tall.fit.job import Job
from pymc_tall.fit.pilot import begin
from pymc_tall.fit.result import Forecast, Rivals, Setup, Way
from pymc_tall.fit.scales import fit_recentring
from pymc_tall.fit.search.identification import check_conditioning
from pymc_tall.fit.search.mode import Mode
from pymc_tall.fit.taylor import explore as pilots
from pymc_tall.fit.taylor.explore import afresh, expanded_at, explore, without_misfits
from pymc_tall.fit.taylor.misfits import light_tailed
from pymc_tall.fit.taylor.power import MOST_WIDENING, choose_power
from pymc_tall.kernels.predictors import predictors
from pymc_tall.proxy.bounds import Boxes
from pymc_tall.proxy.expansion import Expansion
from pymc_tall.proxy.kinds import NO_PROXY, QUADRATIC, WITH_CUBIC, Kind
from pymc_tall.proxy.proxy import Proxy
from pymc_tall.proxy.region import Region
from pymc_tall.proxy.survey import HEAVIEST_WEIGHT, survey, widened

_MOST_PARAMETERS = 100_000  # a pilot keeps hundreds of draws of them


class OnProxy(Way):
    """NUTS on a Taylor expansion proposes, and a test on a few rows decides."""

    name, summary = "proxy", "a proxy, and a few rows a step"

    def attempt(self, job: Job, mode: Mode, rivals: Rivals) -> Iterator[Forecast]:
        n, d = job.model.n_rows, job.d
        if d > _MOST_PARAMETERS or n / 2 < job.n_effects > cost.LARGE_GROUP:
            remedy = "Use ConfidenceMH or ExactMH, with their default options"
            if job.needs.way == "auto":
                remedy = "The rows of data= are too many for that. Put them in the model, in memory"
            cause = (
                f"The model has {d:,} parameters for {n:,} rows, so every draw must visit every row"
            )
            yield Forecast(np.inf, obstacle=f"{cause}. {remedy}.")
        yield Forecast(np.inf if job.why_rows_are_few() else 0.0)
        try:
            yield Forecast(0.0, setup := at_mode(job, mode, self))
            setup = move_anchor(job, setup)
            if rivals.cost < cost.SPLIT_GRADIENTS * n:  # or else no rough forecast could matter
                yield _rough_forecast(job, setup, 0, _tested_rows(job, setup))
            if job.needs.bounds:
                setup = yield from bound_rows(job, setup)
                if (light := light_tailed(setup.proxy, setup.pilot.phis, job.rng)).any():
                    setup = yield from bound_rows(job, setup, light)
            yield Forecast(0.0, as_needed(job, setup), is_ready=True)
        except pilots.Strayed:
            yield Forecast(
                np.inf,
                obstacle="Set-up found no proxy that fits this posterior: every pilot run strayed from "
                "the rows' likelihood. Check that every parameter has a proper prior, or use ExactMH "
                "with its defaults.",
            )

    def power(self, setup: Setup, rng: np.random.Generator) -> float:
        return choose_power(setup, rng)


def _rough_forecast(job: Job, setup: Setup, exact: float, tested: float) -> Forecast:
    """Later stages may do far better, so this alone never hands the job to full passes."""
    below_full = (cost.SPLIT_GRADIENTS - 1) * job.model.n_rows
    return Forecast(min(cost.of_step(cost.NUTS_GRADIENTS, exact, job.d, tested), below_full), setup)


def _tested_rows(job: Job, setup: Setup) -> float:
    """Forecast the rows that a sequential test would read: the square of the weights' total."""
    total, likelihood, region = 0.0, job.likelihood, _region(job, setup)
    for term, batch in zip(likelihood.terms, likelihood.batches):
        boxes = Boxes(term, batch, predictors(term.design, batch, region.anchor), region)
        weights = likelihood.tempering * boxes.weights(QUADRATIC, np.empty(0), np.inf).sum(axis=0)
        total += term.rows.n * np.fmin(weights, HEAVIEST_WEIGHT).mean()
    return total**2


def at_mode(job: Job, mode: Mode, way: Way) -> Setup:
    """Expand the rows at the mode, and refuse a posterior that is too thin for floating point."""
    model, peak = job.model, mode.peak
    check_conditioning(model, peak, job.is_dense)
    none, region = [np.empty(0, int) for _ in model.terms], Region.point(peak.anchor)
    proxy = Proxy(
        model.terms, job.likelihood.tempering, QUADRATIC, region, peak.expansion, [], none
    )
    pilot = begin(model.base.density(proxy.polynomial), peak.theta, job.rng, mode.climber.discrete)
    return Setup(way, model, proxy, pilot)


def move_anchor(job: Job, setup: Setup) -> Setup:
    """Run pilots, and expand again at their mean until the proxy is right there.

    A survey before that would make far too many rows exact.
    """
    setup, error = explore(job, setup)
    may_recentre = job.needs.recentre
    for _ in range(7):  # a proxy that needs more will not settle
        pilot, is_off = setup.pilot, abs(error) > pilots.small_error(job)
        if is_off:
            mended = error < pilots.gross_error(job) and without_misfits(job, setup, pilot, error)
            setup = mended or expanded_at(job, setup, pilot.phis.mean(axis=0))
        # In new coordinates, a pilot sees much further.
        setup, may_recentre = recentre(job, setup) if may_recentre else setup, False
        if not is_off and setup.pilot is pilot:
            break
        setup, error = explore(job, setup, pilot)
    return setup


def recentre(job: Job, setup: Setup) -> Setup:
    """Go to coordinates that straighten the ridges of a hierarchy, if there are any."""
    recentring = fit_recentring(job.model, setup.density(), setup.pilot.thetas)
    if not len(recentring.runs):
        return setup
    return afresh(job, setup._replace(recentring=recentring), setup.pilot.thetas[-1])


def bound_rows(
    job: Job, setup: Setup, light: np.ndarray | None = None
) -> Generator[Forecast, None, Setup]:
    """Survey the rows, again and again until a pilot lands where the last survey assumed.

    Rows that read a coefficient which is marked in ``light`` are exact.
    """
    kind = WITH_CUBIC if job.needs.cubic and not job.is_dense.all() else QUADRATIC
    at_first = setup.proxy.exact_positions
    for number in range(4):  # a proxy that needs more will not settle
        # Exact rows stay exact, so that surveys settle. But the first rests on a pilot that knew
        # none, and a second that found many has just proved wrong and would cost every gradient.
        before = setup.proxy.n_merged
        forget = number == 1 or (number == 2 and before > cost.of_gradient(0, 0))
        setup = _surveyed(
            job, setup, kind, at_first if forget else setup.proxy.exact_positions, light
        )
        if min(before, setup.proxy.n_merged) > 0.75 * job.model.n_rows:  # twice running
            yield Forecast(cost.of_step(cost.NUTS_GRADIENTS, setup.proxy.n_merged, job.d), setup)
        elif setup.proxy.n_merged > cost.STEP:
            yield _rough_forecast(job, setup, setup.proxy.n_merged, 0)
        setup = explore(job, setup)[0]
        if not setup.proxy.damping and setup.proxy.region.holds(setup.pilot.phis):
            break
    return setup


def as_needed(job: Job, setup: Setup) -> Setup:
    """Take away what only set-up needed: some methods have no proxy, or no bounds."""
    proxy, needs = setup.proxy, job.needs
    if needs.bounds:
        return setup if needs.taylor else _surveyed(job, setup, NO_PROXY, None)
    proxy = replace(proxy, region=replace(_region(job, setup), anchor=proxy.region.anchor))
    if not needs.taylor:
        nothing = replace(Expansion.zero(len(job.is_dense)), value=proxy.expansion.value)
        proxy = replace(proxy, kind=NO_PROXY, expansion=nothing)
    return setup._replace(proxy=proxy)


def _region(job: Job, setup: Setup) -> Region:
    lowest_power = 1 - MOST_WIDENING / np.sqrt(job.d)
    return Region.around(setup.pilot.phis, job.is_dense, job.escape, lowest_power**-0.5)


def _surveyed(
    job: Job, setup: Setup, kind: Kind, kept: list | None, light: np.ndarray | None = None
) -> Setup:
    job.report("bounding the rows")
    region = widened(job.likelihood, _region(job, setup), kind)
    return setup._replace(proxy=survey(job.likelihood, region, kind, kept, light))
