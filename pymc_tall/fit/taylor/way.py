"""Set up a Taylor proxy, in stages. Each takes a ``Setup`` and returns a better one."""

from collections.abc import Generator, Iterator
from dataclasses import replace

import numpy as np

from pymc_tall._errors import NotTallError
from pymc_tall._meter import STEP
from pymc_tall.fit import cost
from pymc_tall.fit.effects.coordinates import fit_transport
from pymc_tall.fit.effects.gaussian import Conditional
from pymc_tall.fit.effects.local import fit_local
from pymc_tall.fit.effects.structure import Structure
from pymc_tall.fit.effects.target import Target
from pymc_tall.fit.full.start import Start
from pymc_tall.fit.job import DRAWS_TO_CORRELATE, Job
from pymc_tall.fit.pilot import begin
from pymc_tall.fit.probing import NOWHERE
from pymc_tall.fit.result import Forecast, Rivals, Setup, Way
from pymc_tall.fit.search.mode import Mode
from pymc_tall.fit.taylor import explore as pilots
from pymc_tall.fit.taylor.explore import (
    afresh,
    expanded_at,
    explore,
    with_all_draws,
    without_misfits,
)
from pymc_tall.fit.taylor.misfits import light_tailed
from pymc_tall.fit.taylor.power import MOST_WIDENING, choose_power
from pymc_tall.kernels.predictors import predictors
from pymc_tall.kernels.transport import Transport
from pymc_tall.proxy.bounds import Boxes
from pymc_tall.proxy.expansion import Expansion
from pymc_tall.proxy.kinds import NO_PROXY, QUADRATIC, WITH_CUBIC, Kind
from pymc_tall.proxy.proxy import Proxy
from pymc_tall.proxy.region import Region
from pymc_tall.proxy.survey import HEAVIEST_WEIGHT, survey, widened, with_landmarks

_MOST_PARAMETERS = 100_000  # a pilot keeps hundreds of draws of them


class OnProxy(Way):
    """NUTS on a Taylor expansion proposes, and a test on a few rows decides."""

    name, noun, summary = "proxy", "a proxy", "a proxy, and a few rows a step"

    def attempt(self, job: Job, mode: Mode, rivals: Rivals) -> Iterator[Forecast]:
        n, d = job.model.n_rows, job.d
        if d > _MOST_PARAMETERS or n / 2 < job.n_effects > cost.LARGE_GROUP:
            remedy = "Use ConfidenceMH or ExactMH, with their default options"
            if job.needs.way == "auto":
                remedy = "The rows of data= are too many for that. Put them in the model, in memory"
            raise NotTallError(
                f"The model has {d:,} parameters for {n:,} rows, so every draw must visit every "
                f"row. {remedy}."
            )
        least = cost.of_step(job.model, cost.NUTS_GRADIENTS, 0) if rivals.guide else 0.0
        yield Forecast(np.inf if job.why_rows_are_few() else least, can_refit=True)
        setup = at_mode(job, mode, self)
        if guide := rivals.guide:
            anchor = job.model.coefficients(draws := guide.draws()).mean(axis=0)
            setup = afresh(job, expanded_at(job, setup, anchor), draws[-1])
        yield Forecast(least, setup, can_refit=True)
        may_recentre = job.needs.recentre and not len(mode.bimodal)
        setup = move_anchor(job, setup, mode if may_recentre else None)
        if rivals.cost < cost.on_all_rows(job.model, cost.SPLIT_GRADIENTS):  # or it cannot matter
            yield _rough_forecast(job, setup, 0, _tested_rows(job, setup))
        if job.needs.bounds:
            setup = yield from bound_rows(job, setup)
            if (light := light_tailed(setup.proxy, setup.pilot.phis, job.rng)).any():
                setup = yield from bound_rows(job, setup, light)
        yield Forecast(np.inf, as_needed(job, setup), is_ready=True, can_refit=True)

    def power(self, setup: Setup, rng: np.random.Generator) -> float:
        return choose_power(setup, rng)


def _rough_forecast(job: Job, setup: Setup, direct: float, tested: float) -> Forecast:
    """Later stages may do far better, so this alone never hands the job to full passes."""
    below_full = cost.on_all_rows(job.model, cost.SPLIT_GRADIENTS - 1)
    rough = cost.of_step(job.model, cost.NUTS_GRADIENTS, direct, tested)
    return Forecast(min(rough, below_full), setup)


def _tested_rows(job: Job, setup: Setup) -> float:
    """Forecast the rows that a sequential test would read: the square of the weights' total."""
    total, likelihood, region = 0.0, job.likelihood, _region(job, setup)
    for term, batch in zip(likelihood.terms, likelihood.batches):
        boxes = Boxes(term, batch, predictors(term.design, batch, region.anchor), region)
        weights = likelihood.tempering * boxes.weights(QUADRATIC, np.empty(0), np.inf).sum(axis=0)
        total += term.rows.n * np.fmin(weights, HEAVIEST_WEIGHT).mean()
    return total**2


def at_mode(job: Job, mode: Mode, way: Way) -> Setup:
    """Expand the rows at the mode."""
    model, peak, tempering = job.model, mode.peak, job.likelihood.tempering
    none, region = [NOWHERE] * len(model.terms), Region.point(peak.anchor)
    proxy = Proxy(model.terms, tempering, QUADRATIC, region, peak.expansion, [], none)
    pilot = begin(model.base.density(proxy.polynomial), peak.theta, job.rng, mode.climber.discrete)
    return Setup(way, model, proxy, pilot)


def move_anchor(job: Job, setup: Setup, mode: Mode | None = None) -> Setup:
    """Run pilots, and expand again at their mean until the proxy is right there.

    A survey before that would make far too many rows direct. With a ``mode``, coordinates may change.
    """
    structure = mode.climber.structure if mode and not setup.pilot.discrete else None
    if mode and structure and len((local := fit_local(job, mode, structure.local)).places):
        setup = afresh(job, setup._replace(transport=Transport(local=local)), mode.peak.theta)
    structure = structure if structure and structure.is_hyper.any() else None
    if structure:  # this pilot only has to find the hyperparameters
        setup, error = explore(job, transported(job, setup, structure), is_rough=True)
    else:
        setup, error = explore(job, setup)
    for _ in range(cost.ROUNDS):
        pilot, is_off = setup.pilot, abs(error) > pilots.small_error(job)
        if is_off:
            mended = error < pilots.gross_error(job) and without_misfits(job, setup, pilot, error)
            setup = mended or expanded_at(job, setup, pilot.phis.mean(axis=0))
        if structure:  # the first coordinates were fitted at the scales' initial values
            setup, structure = transported(job, setup, structure), None
        elif not is_off:
            break
        setup, error = explore(job, setup, pilot)
    return with_all_draws(job, setup)


def transported(job: Job, setup: Setup, structure: Structure) -> Setup:
    """Go to coordinates that straighten the funnels of a hierarchy, around the pilot's draws."""
    draws, root = setup.draws(), None
    centre, _, sds, *_ = Start.among(draws, structure)
    if len(draws) > DRAWS_TO_CORRELATE * structure.is_hyper.sum():  # or else chance makes ridges
        root = (draws - draws.mean(axis=0)).T[structure.shared] / len(draws) ** 0.5
    target = Target(job, setup.proxy.direct, setup.proxy.polynomial)
    transport = fit_transport(Conditional(target, structure, centre, centre, sds), root)
    transport = transport._replace(local=setup.transport.local)
    return afresh(job, setup._replace(transport=transport), draws[-1])


def bound_rows(
    job: Job, setup: Setup, light: np.ndarray | None = None
) -> Generator[Forecast, None, Setup]:
    """Survey the rows, again and again until a pilot lands where the last survey assumed.

    Rows that read a coefficient which is marked in ``light`` are direct.
    """
    kind = WITH_CUBIC if job.needs.cubic and not job.is_dense.all() else QUADRATIC
    at_first = setup.proxy.direct_positions
    for number in range(cost.ROUNDS // 2):
        # Direct rows stay direct, so that surveys settle. But the first rests on a pilot that knew
        # none, and a second that found many has just proved wrong and would cost every gradient.
        before, was_damped = setup.proxy.n_merged, setup.proxy.damping
        forget = number == 1 or (number == 2 and before > job.model.base.cost)
        kept = at_first if forget else setup.proxy.direct_positions
        setup = _surveyed(job, setup, kind, kept, light)
        # A damped proxy may have misled the pilot, so then only a second survey is believed.
        if min(before if was_damped else np.inf, setup.proxy.n_merged) > 0.5 * job.model.n_rows:
            if job.has_floor:
                raise NotTallError("Most rows would be direct.")
        elif setup.proxy.n_merged > STEP:
            yield _rough_forecast(job, setup, setup.proxy.n_merged, 0)
        setup = explore(job, setup)[0]
        if not setup.proxy.damping and setup.proxy.region.holds(setup.pilot.phis):
            break
        setup = with_all_draws(job, setup)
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
    margin, hessian = (1 - MOST_WIDENING / np.sqrt(job.d)) ** -0.5, setup.proxy.expansion.hessian
    return Region.around(setup.pilot.phis, job.is_dense, job.escape, margin, hessian, job.is_free)


def _surveyed(
    job: Job, setup: Setup, kind: Kind, kept: list | None, light: np.ndarray | None = None
) -> Setup:
    job.report("bounding the rows")
    region = widened(job.likelihood, _region(job, setup), kind)
    marks = None
    if job.needs.hamiltonian:  # the rate bounds of other methods know only |u|
        draws = setup.pilot.phis, job.escape, cost.WANTED_DRAWS
        region, marks = with_landmarks(job.likelihood, region, kind, job.tables, *draws)
    return setup._replace(proxy=survey(job.likelihood, region, kind, kept, light, marks))
