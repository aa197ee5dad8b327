"""Set up on cells, where the posterior is too curved for a Taylor proxy and the columns are few."""

from collections.abc import Iterator

import numpy as np

from pymc_tall._errors import NotTallError
from pymc_tall.fit import cost
from pymc_tall.fit.job import Job
from pymc_tall.fit.pilot import begin, run_nuts
from pymc_tall.fit.probing import FEW_ENTRIES, spaced
from pymc_tall.fit.result import Forecast, Rivals, Setup, Way
from pymc_tall.fit.search.mode import Mode
from pymc_tall.fit.taylor.way import at_mode
from pymc_tall.kernels.accept.decision import Test
from pymc_tall.kernels.accept.squeeze import squeeze_test
from pymc_tall.kernels.propose.proposal import Effort
from pymc_tall.proxy.cells import divide, stand_ins
from pymc_tall.proxy.expansion import Expansion
from pymc_tall.proxy.kinds import ON_CELLS
from pymc_tall.proxy.proxy import Proxy
from pymc_tall.proxy.region import Region
from pymc_tall.proxy.residuals import Residuals

MOST_COLUMNS = 5  # the nodes of a cell multiply with each column that is not discrete
_FEWEST_NODES = 1000  # those of one smooth curve
_ERROR = 2e-3  # aimed at. Twice this share of the steps cost a pass
_LEEWAY = 5  # times that error is let pass, at draws to which the cells were not fitted
_PROBES = 20  # draws, at which the error is averaged
_CAREFUL = Effort(target=0.95)  # at the usual target, NUTS diverges where a ridge bends


class OnCells(Way):
    """NUTS on the nodes proposes, and a bound on the interpolation's error decides."""

    name, noun, summary = "cells", "cells", "cells: interpolation in the data stands for the rows"

    def attempt(self, job: Job, mode: Mode, rivals: Rivals) -> Iterator[Forecast]:
        if cause := _obstacle(job):
            raise NotTallError(f"Cells cannot serve this model: {cause}.")
        model, tried = job.model, 0.0
        fewest = cost.of_step(model, cost.NUTS_GRADIENTS, _FEWEST_NODES)
        yield Forecast(np.inf if job.why_rows_are_few() else fewest)
        while (
            to_beat := min(rivals.cost, cost.on_all_rows(model, cost.SPLIT_GRADIENTS))
        ) >= 2 * tried:
            start = (rivals.setup or at_mode(job, mode, self))._replace(way=self, origin=None)
            if setup := _fitted(job, start, to_beat / cost.NUTS_GRADIENTS / model.row_cost):
                yield Forecast(np.inf, setup, is_ready=True)
            # If the other ways turn out to cost more, then more nodes will pay.
            yield Forecast(2 * (tried := to_beat))
        raise NotTallError("Cells need too many nodes, or meet an edge of the support.")

    def test(self, own: Test) -> Test:
        return squeeze_test

    def guarantee(self, setup: Setup) -> str:
        return "exact: each decision is that of the full data"


def _obstacle(job: Job) -> str:
    terms = job.model.terms
    obstacles = {
        "its rows do not fit in memory": not job.fits_in_memory,
        # With more, Taylor weights are large for want of rows, not by curvature.
        f"it has over {FEW_ENTRIES} coefficients": len(job.is_dense) > FEW_ENTRIES,
        # A pilot may never see their rare values.
        "it has discrete parameters": job.model.parameters.is_discrete.any(),
        f"each term must have 1 to {MOST_COLUMNS} columns": not terms
        or not all(0 < term.n_read <= MOST_COLUMNS for term in terms),
        "an operation has no interval rule": any(term.formula.unbounded_ops for term in terms),
    }
    return next((cause for cause, applies in obstacles.items() if applies), "")


def _fitted(job: Job, start: Setup, most_nodes: float) -> Setup | None:
    """Fit cells at a pilot's draws and run a pilot on them, in turn, until they agree."""
    probes, pilot = start.pilot.phis[-1:], None
    for _ in range(cost.ROUNDS // 2):
        job.report("dividing the rows into cells")
        if (proxy := _proxy(job, probes, most_nodes)) is None:
            return None
        job.report("running a pilot on the cells")
        density = start._replace(proxy=proxy).density()
        pilot = pilot or begin(density, start.pilot.thetas[-1], job.rng)._replace(effort=_CAREFUL)
        pilot = run_nuts(density, pilot, job.draws, job.rng)
        probes = _probes(pilot.phis)
        if np.mean([proxy.error_bound(phi) for phi in probes]) < _LEEWAY * _ERROR:
            break
    else:
        return None
    if _has_wall(job, proxy, start._replace(pilot=pilot).draws(job.draws)):
        return None
    for phi, truth in zip(probes, job.likelihood.totals(*probes[:2])):
        error = truth - proxy.direct_total(phi)
        Residuals(proxy, density).check_total(phi, error, proxy.error_bound(phi))
    return start._replace(proxy=proxy, pilot=pilot)


def _probes(phis: np.ndarray) -> np.ndarray:
    """Return some of the draws, and those at the ends of each coefficient's range."""
    some = spaced(np.arange(len(phis)), _PROBES)
    return phis[np.unique([*some, *phis.argmin(axis=0), *phis.argmax(axis=0)])]


def _proxy(job: Job, probes: np.ndarray, most_nodes: float) -> Proxy | None:
    terms, tempering = job.model.terms, job.likelihood.tempering
    all_cells, nodes, positions = [], [], []
    for term in terms:
        data = term.batch(term.rows.take(np.arange(term.rows.n))).columns[: term.n_read]
        if not (parts := divide(term, data, probes, _ERROR / tempering, most_nodes)):
            return None
        batch, counts = stand_ins(term, data, *parts)
        all_cells.append(parts[0])
        nodes.append(term.as_direct(batch, tempering * counts))
        positions.append(parts[2])
        most_nodes -= len(counts)
    region, nothing = Region.point(probes[0]), Expansion.zero(len(job.is_dense))
    return Proxy(terms, tempering, ON_CELLS, region, nothing, nodes, positions, cells=all_cells)


def _has_wall(job: Job, proxy: Proxy, thetas: np.ndarray) -> bool:
    """Say whether a node can become impossible. No row need be, and chains would never go there."""
    # At twice their distance from the mean, the draws reach beyond those of any long run.
    phis = job.model.coefficients(2 * thetas - thetas.mean(axis=0))
    return not all(np.isfinite(proxy.direct_total(phi)) for phi in phis)
