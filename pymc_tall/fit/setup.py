"""Set-up: from a compiled model and its rows to a proxy and a fit, in stages.

Each stage takes a ``Setup`` and returns a better one. The seed is fixed, so that ``random_seed``
alone fixes the draws.
"""

from dataclasses import replace

import numpy as np

from pymc_tall.fit.curves import instead_of_exact_rows, may_use_cells, on_cells, taylor_cost
from pymc_tall.fit.explore import Job, NoProxyError, afresh, expanded_at, explore, without_misfits
from pymc_tall.fit.identification import check_conditioning, check_proper
from pymc_tall.fit.misfits import light_tailed
from pymc_tall.fit.mode import ModeSearch
from pymc_tall.fit.pilot import begin
from pymc_tall.fit.result import Fit, Setup
from pymc_tall.fit.scales import fit_recentring
from pymc_tall.proxy.expansion import Expansion
from pymc_tall.proxy.kinds import NO_PROXY, QUADRATIC, WITH_CUBIC, Kind
from pymc_tall.proxy.proxy import Proxy
from pymc_tall.proxy.region import Region
from pymc_tall.proxy.survey import survey, widened

_MOST_MOVES, _MOST_SURVEYS = 7, 4  # a proxy that needs more will not settle
_MANY_EXACT = 200  # merged rows, beyond which they cost more than the rest of a gradient
_MOST_EXACT = 0.75  # of the rows; beyond it, reading all is about as quick, and needs no test
MOST_WIDENING = 0.5  # of the proposals' tails; see ``first_stage.choose_power``


def on_proxy(job: Job) -> Setup:
    """Build the proxy and the fit."""
    at_mode = find_mode(job)
    try:
        return _from_mode(job, at_mode)
    except NoProxyError:
        if found := on_cells(job, at_mode.fit, np.inf):
            return found
        raise


def _from_mode(job: Job, at_mode: Setup) -> Setup:
    setup = move_anchor(job, at_mode)
    cost = taylor_cost(job, _region(job, setup)) if may_use_cells(job) else 0
    if found := on_cells(job, setup.fit, cost):
        return found
    if job.needs.bounds:
        setup = bound_rows(job, setup)
        setup = setup if setup.proxy.cells else cover_tails(job, setup)
    setup = as_needed(job, setup)
    return setup._replace(fit=setup.fit._replace(passes=job.likelihood.passes))


def find_mode(job: Job) -> Setup:
    """Expand the rows near the mode, and refuse a posterior that no chain could cover."""
    job.report("finding the mode")
    model, search = job.model, ModeSearch(job.model, job.likelihood, job.rng)
    mode, others = search.run(job.hints)
    check_proper(model, job.likelihood, mode.theta, search.subsample)
    check_conditioning(model, mode, job.is_dense)
    none, region = [np.empty(0, int) for _ in model.terms], Region.point(mode.anchor)
    proxy = Proxy(
        model.terms, job.likelihood.tempering, QUADRATIC, region, mode.expansion, [], none
    )
    pilot = begin(model.base.density(proxy.polynomial), mode.theta, job.rng, search.discrete)
    return Setup(model, proxy, Fit(pilot, other_modes=others))


def move_anchor(job: Job, setup: Setup) -> Setup:
    """Run pilots, and expand again at their mean until the proxy is right there.

    A survey before that would make far too many rows exact.
    """
    setup, error = explore(job, setup)
    recentred = recentre(job, setup) if job.needs.recentre else None
    for _ in range(_MOST_MOVES):
        pilot = setup.fit.pilot
        if abs(error) > job.small_error:
            mended = error < job.gross_error and without_misfits(job, setup, pilot, error)
            setup = mended or expanded_at(job, setup, pilot.phis.mean(axis=0))
        elif recentred is None:
            break
        # In new coordinates, a pilot sees much further.
        setup, error = explore(job, setup._replace(fit=recentred or setup.fit), pilot)
        recentred = None
    return setup


def recentre(job: Job, setup: Setup) -> Fit | None:
    """Return a fit in coordinates that straighten the ridges of a hierarchy, if there are any."""
    thetas = setup.fit.pilot.thetas
    recentring = fit_recentring(job.model, setup.density(), thetas)
    if not len(recentring.runs):
        return None
    return afresh(
        job, setup._replace(fit=setup.fit._replace(recentring=recentring)), thetas[-1]
    ).fit


def bound_rows(job: Job, setup: Setup, light: np.ndarray | None = None) -> Setup:
    """Survey the rows, again and again until a pilot lands where the last survey assumed."""
    kind = WITH_CUBIC if job.needs.cubic and not job.is_dense.all() else QUADRATIC
    at_first = setup.proxy.exact_positions
    for number in range(_MOST_SURVEYS):
        # Exact rows stay exact, so that surveys settle. But the first rests on a pilot that knew
        # none, and a second that found many has just proved wrong and would cost every gradient.
        forget = number == 1 or (number == 2 and setup.proxy.n_merged > _MANY_EXACT)
        kept = at_first if forget else setup.proxy.exact_positions
        before, setup = setup.proxy.n_merged, _surveyed(job, setup, kind, kept, light)
        if found := instead_of_exact_rows(job, setup):
            return found
        share = min(before, setup.proxy.n_merged) / max(setup.proxy.n_rows, 1)  # twice running
        if job.may_read_all and share > _MOST_EXACT and not setup.fit.pilot.effort.jumps:
            raise NoProxyError("Most rows would be exact.")
        setup = explore(job, setup)[0]
        if not setup.proxy.damping and setup.proxy.region.holds(setup.fit.pilot.phis):
            break
    return setup


def cover_tails(job: Job, setup: Setup) -> Setup:
    """Make rows exact wherever the proxy would miss a tail."""
    light = light_tailed(setup.proxy, setup.fit.pilot.phis, job.rng)
    return bound_rows(job, setup, light) if light.any() else setup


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
    pilot, escape = setup.fit.pilot, job.escape
    lowest_power = 1 - MOST_WIDENING / np.sqrt(pilot.thetas.shape[1])
    return Region.around(pilot.phis, job.is_dense, escape, lowest_power**-0.5)


def _surveyed(
    job: Job, setup: Setup, kind: Kind, kept: list | None, light: np.ndarray | None = None
) -> Setup:
    job.report("bounding the rows")
    region = widened(job.likelihood, _region(job, setup), kind)
    return setup._replace(proxy=survey(job.likelihood, region, kind, kept, light))
