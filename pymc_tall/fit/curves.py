"""Set up on cells, where the posterior is too curved for a Taylor proxy and the columns are few."""

import numpy as np

from pymc_tall.fit.explore import Job
from pymc_tall.fit.pilot import begin, run_pilot
from pymc_tall.fit.result import Fit, Setup
from pymc_tall.kernels.predictors import predictors
from pymc_tall.kernels.propose.proposal import Effort
from pymc_tall.proxy.bounds import Boxes
from pymc_tall.proxy.cells import divide, stand_ins
from pymc_tall.proxy.expansion import Expansion
from pymc_tall.proxy.kinds import ON_CELLS, QUADRATIC
from pymc_tall.proxy.proxy import Proxy
from pymc_tall.proxy.region import Region
from pymc_tall.proxy.residuals import Residuals
from pymc_tall.proxy.survey import HEAVIEST_WEIGHT

_MOST_COLUMNS = 5  # the nodes of a cell multiply with each column that is not discrete
_MOST_COEFFICIENTS = 50  # with more, Taylor weights are large for want of rows, not by curvature
_CHEAP = 2500  # rows a draw; the nodes of even one smooth curve come to as many
_GRADIENTS = 10  # that a draw takes on a ridge. Each reads all nodes
_MOST_PASSES = 4  # that a draw may cost, which leaves a clear gain over a pass for each gradient
_ERROR, _LARGEST_ERROR = 2e-3, 1e-2  # aimed at, and let pass. Twice this share costs a pass
_PROBES, _MOST_ROUNDS = 20, 4  # draws at which cells are fitted; fits, before giving up
_ON_A_RIDGE = Effort(target=0.95)  # at the usual target, NUTS diverges where a ridge bends
_STRETCH = 2.0  # of a pilot's draws, which then reach beyond any that a long run would make


def may_use_cells(job: Job) -> bool:
    """Say whether the model and the method allow cells."""
    model = job.model
    return (
        job.may_read_all
        and bool(model.terms)
        and len(job.is_dense) <= _MOST_COEFFICIENTS
        and not model.parameters.is_discrete.any()  # a pilot may never see their rare values
        and all(0 < t.n_read <= _MOST_COLUMNS and not t.formula.unbounded_ops for t in model.terms)
    )


def taylor_cost(job: Job, region: Region) -> float:
    """Forecast the rows that a draw would read with a Taylor proxy: its weights' total, squared."""
    total, likelihood = 0.0, job.likelihood
    for term, batch in zip(likelihood.terms, likelihood.batches):
        boxes = Boxes(term, batch, predictors(term.design, batch, region.anchor), region)
        weights = likelihood.tempering * boxes.weights(QUADRATIC, np.empty(0), np.inf).sum(axis=0)
        total += term.rows.n * np.fmin(weights, HEAVIEST_WEIGHT).mean()
    return total**2


def on_cells(job: Job, start: Fit, to_beat: float) -> Setup | None:
    """Return a set-up on cells, if a draw then reads fewer rows than ``to_beat``."""
    if to_beat < _CHEAP or not may_use_cells(job):
        return None
    most_nodes = min(to_beat, _MOST_PASSES * job.model.n_rows) / _GRADIENTS
    probes, pilot = start.pilot.phis[-1:], None
    for _ in range(_MOST_ROUNDS):
        job.report("dividing the rows into cells")
        if (proxy := _proxy(job, probes, most_nodes)) is None:
            return None
        job.report("running a pilot on the cells")
        density = job.model.base.density(proxy.polynomial, proxy.exact, recentring=start.recentring)
        pilot = pilot or begin(density, start.pilot.thetas[-1], job.rng)._replace(
            effort=_ON_A_RIDGE
        )
        pilot = run_pilot(density, pilot, job.draws, job.rng)
        probes = _probes(pilot.phis)
        if np.mean([proxy.error_bound(phi) for phi in probes]) < _LARGEST_ERROR:
            break
    else:
        return None
    if _has_wall(job, proxy, np.array([start.to_model(theta) for theta in pilot.thetas])):
        return None
    for phi, truth in zip(probes, job.likelihood.totals(*probes[:2])):
        error = truth - proxy.exact_total(phi)
        Residuals(proxy, density).check_total(phi, error, proxy.error_bound(phi))
    way = "cells: a Taylor proxy would be dear, and the rows have few columns"
    fit = start._replace(pilot=pilot, way=way, passes=job.likelihood.passes)
    return Setup(job.model, proxy, fit)


def instead_of_exact_rows(job: Job, surveyed: Setup) -> Setup | None:
    """Return a set-up on cells, if they have fewer nodes than a survey has left exact rows."""
    n = surveyed.proxy.n_merged
    return on_cells(job, surveyed.fit, _GRADIENTS * n) if n > _CHEAP else None


def _probes(phis: np.ndarray) -> np.ndarray:
    """Return some of the draws, and those at the ends of each coefficient's range."""
    spaced = np.arange(_PROBES) * len(phis) // _PROBES
    return phis[np.unique([*spaced, *phis.argmin(axis=0), *phis.argmax(axis=0)])]


def _proxy(job: Job, probes: np.ndarray, most_nodes: float) -> Proxy | None:
    terms, tempering = job.model.terms, job.likelihood.tempering
    all_cells, nodes, positions = [], [], []
    job.likelihood.count_pass()
    for term in terms:
        data = term.batch(term.rows.take(np.arange(term.rows.n))).columns[: term.n_read]
        if not (parts := divide(term, data, probes, _ERROR / tempering, most_nodes)):
            return None
        batch, counts = stand_ins(term, data, *parts)
        all_cells.append(parts[0])
        nodes.append(term.as_exact(batch, tempering * counts))
        positions.append(parts[2])
        most_nodes -= len(counts)
    region, nothing = Region.point(probes[0]), Expansion.zero(len(job.is_dense))
    return Proxy(terms, tempering, ON_CELLS, region, nothing, nodes, positions, cells=all_cells)


def _has_wall(job: Job, proxy: Proxy, thetas: np.ndarray) -> bool:
    """Say whether a node can become impossible. No row need be, and chains would never go there."""
    phis = job.model.coefficients(thetas + (_STRETCH - 1) * (thetas - thetas.mean(axis=0)))
    return not all(np.isfinite(proxy.exact_total(phi)) for phi in phis)
