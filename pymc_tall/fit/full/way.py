"""Set-up for chains that read all rows at each gradient, or all the rows of small groups.

Chains run exact Hamiltonian Monte Carlo, in coordinates where few gradients make a draw.
"""

import math
from collections.abc import Iterator

import numpy as np

from pymc_tall._errors import NotTallError
from pymc_tall.fit import cost
from pymc_tall.fit.effects.local import fit_local
from pymc_tall.fit.effects.structure import Structure
from pymc_tall.fit.effects.target import Target
from pymc_tall.fit.full.pilot import run_split
from pymc_tall.fit.full.rows import all_rows, gathered, in_small_groups
from pymc_tall.fit.full.start import Start, find_start, refitted
from pymc_tall.fit.job import FEWEST_DRAWS, Job
from pymc_tall.fit.pilot import SHORT_RUN, begin, run_nuts
from pymc_tall.fit.probing import FEW_ENTRIES, NOWHERE
from pymc_tall.fit.result import Forecast, Rivals, Setup, Way
from pymc_tall.fit.search.mode import Mode
from pymc_tall.fit.taylor.misfits import light_tailed
from pymc_tall.kernels.accept.decision import Test
from pymc_tall.kernels.density import Polynomial
from pymc_tall.kernels.direct_rows import DirectRows
from pymc_tall.kernels.transport import UNCHANGED
from pymc_tall.proxy.kinds import QUADRATIC
from pymc_tall.proxy.region import Region
from pymc_tall.proxy.survey import survey, widened

_MOST_EXACT = 0.25  # of the rows; beyond it, a proxy for the rest saves less than its test costs
_NO_DIVISION = "The rows do not divide into small groups and a long rest."


class _OnRows(Way):
    subsamples = False

    def first_window(self, setup: Setup) -> int:
        """Gradients are dear, so chains keep the pilot's metric."""
        return 0


def _needs_nuts(job: Job, mode: Mode) -> bool:
    """Split HMC needs one Gaussian that fits the whole mode, and all parameters to be its own.

    Among few parameters, NUTS with a dense metric takes few steps, and copes with any shape.
    """
    if job.d <= FEW_ENTRIES or not job.needs.recentre or len(mode.bimodal):
        return True
    return 2 * int(np.sum(mode.climber.structure.local)) > job.d  # those are far from Gaussian


def _start(mode: Mode) -> np.ndarray:
    return mode.climber.possible if mode.near is None else mode.near


class FullPasses(_OnRows):
    """Exact Hamiltonian Monte Carlo on all rows."""

    name, noun, summary = "full", "full passes", "full passes"

    def attempt(self, job: Job, mode: Mode, rivals: Rivals) -> Iterator[Forecast]:
        if not (model := job.model).n_rows:
            raise NotTallError("Full passes need a sum over rows.")
        yield Forecast(least := cost.on_all_rows(model, cost.SPLIT_GRADIENTS))
        proxy, with_nuts, guide = all_rows(job), _needs_nuts(job, mode), rivals.guide
        if with_nuts and guide:  # on all rows, NUTS will need as many gradients as it did there
            gradients = guide.pilot.n_steps * guide.pilot.effort.repeats
            gradients *= 1 + FEWEST_DRAWS / cost.WANTED_DRAWS  # for its pilot too
            yield Forecast(least := cost.of_step(model, gradients, proxy.n_merged))
        target, transport = Target(job, proxy.direct, proxy.polynomial), UNCHANGED
        theta = guide.draws()[-1] if guide else mode.peak.theta if with_nuts else _start(mode)
        structure = mode.climber.structure if job.needs.recentre and not len(mode.bimodal) else None
        # With no coordinates to fit, a second try would only be the floor again.
        if can_refit := bool(structure and (structure.variables or not with_nuts)):
            assert structure
            yield Forecast(least, can_refit=True)
            if guide:
                start = refitted(target, structure, Start.among(guide.draws(), structure))
            else:
                start = find_start(target, structure, Start.cold(target, structure, theta))
            theta, transport = start.draw, start.transport
            if not with_nuts:
                transport, pilot = run_split(target, structure, start, NOWHERE)
                of_nuts = cost.on_all_rows(model, cost.WIDE_NUTS_GRADIENTS)
                yield Forecast(of_nuts, Setup(self, model, proxy, pilot, transport), True, True)
                theta = transport.to_model(pilot.thetas[-1])  # NUTS may do better, in these too
        if structure and with_nuts:
            transport = transport._replace(local=fit_local(job, mode, structure.local))
        job.report("running NUTS on all rows")
        density, theta = target.density(transport), model.base.from_model(transport, theta)
        pilot = begin(density, theta, job.rng, mode.climber.discrete)
        pilot = run_nuts(density, pilot, SHORT_RUN, job.rng)  # it only supplies starts
        yield Forecast(math.inf, Setup(self, model, proxy, pilot, transport), True, can_refit)

    def test(self, own: Test) -> None:
        return None


class SmallGroups(_OnRows):
    """The rows of small groups are read at every gradient, and a Taylor proxy stands for the rest."""

    name, noun = "groups", "a proxy beside small groups"
    summary = "the rows of small groups at every gradient, and a proxy for the rest"

    def attempt(self, job: Job, mode: Mode, rivals: Rivals) -> Iterator[Forecast]:
        if _needs_nuts(job, mode) or not job.fits_in_memory:
            raise NotTallError(_NO_DIVISION)
        yield Forecast(0.0 if job.why_rows_are_few() else math.inf)
        theta, (positions, is_small) = _start(mode), in_small_groups(job)
        if sum(map(len, positions)) > _MOST_EXACT * job.model.n_rows or is_small.all():
            raise NotTallError(_NO_DIVISION)
        structure, places = mode.climber.structure, np.flatnonzero(~is_small)
        target, start = _newton(job, structure, theta, gathered(job, positions), positions)
        transport, pilot = run_split(target, structure, start, places)
        job.report("bounding the rows")
        region = Region.around(pilot.phis, job.is_dense[places], job.escape, 1.0)
        region = widened(job.likelihood, region.within(target.polynomial.anchor, places), QUADRATIC)
        proxy = survey(job.likelihood, region, QUADRATIC, positions)
        if light_tailed(proxy, pilot.phis, job.rng, places).any():
            raise NotTallError("A proxy for the large groups would miss the posterior's tails.")
        yield Forecast(math.inf, Setup(self, job.model, proxy, pilot, transport), is_ready=True)


def _newton(
    job: Job,
    structure: Structure,
    theta: np.ndarray,
    direct: list[DirectRows],
    positions: list[np.ndarray],
) -> tuple[Target, Start]:
    """Fit the groups beside a subsample of the other rows, and then beside their expansions."""
    model, likelihood = job.model, job.likelihood
    target = Target(job, direct, Polynomial.zero(len(job.is_dense)))
    for term, rows, few in zip(model.terms, positions, likelihood.batches):
        some = np.setdiff1d(job.rng.integers(term.rows.n, size=few.columns.shape[1]), rows)
        if len(some):
            share = likelihood.tempering * (term.rows.n - len(rows)) / len(some)
            counts = np.full(len(some), share)
            target.direct.append((term, term.as_direct(term.batch(term.rows.take(some)), counts)))
    start = find_start(target, structure, Start.cold(target, structure, theta))
    for _ in range(cost.ROUNDS):
        anchor = model.coefficients(start.centre[None])[0]
        expansion = likelihood.expansion(anchor, positions)
        target = Target(job, direct, expansion.polynomial(anchor))
        start = find_start(target, structure, start)
        step = model.coefficients(start.centre[None])[0] - anchor
        one_sd_each = np.count_nonzero(expansion.spread)
        if abs(step @ (expansion.hessian @ step)) < one_sd_each:
            return target, start
    raise NotTallError("No proxy fits the large groups.")
