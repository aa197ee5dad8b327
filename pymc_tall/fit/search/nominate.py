"""Say where modes may be, going by few rows. Only all rows may drop, merge or weigh them.

The effects are pooled here: few rows say too little of each.
"""

import numpy as np

from pymc_tall._meter import Meter
from pymc_tall.fit import cost
from pymc_tall.fit.probing import FEW_ENTRIES
from pymc_tall.fit.search.landscape import NO_GAIN, End, Landscape
from pymc_tall.fit.search.mode import Climber
from pymc_tall.fit.search.scan import scan
from pymc_tall.kernels.density import Density

LOST = 50  # a gap in the log-density that no width makes up for
STARTS = 8  # for each peak that has been found. One with as large a basin is missed once in e^8
_MOST_NOMINEES = 32  # each costs a pass
_GROWTH = 16  # times the rows, for a scan that has seen nothing stand out
_OVERWHELMING, _FEEBLE = 1000, 20  # the rows are made worth so many times all, or so many in all


def nominees(climber: Climber, theta: np.ndarray, places: np.ndarray) -> list[End]:
    """Return peaks in θ[places], with the other entries as they are."""
    job, n = climber.job, climber.job.model.n_rows
    if not len(places):
        return []
    few = Landscape(job, climber.subsample, places)
    ends = _from_many_starts(climber, few, theta)
    sizes = job.model.parameters.sizes
    entries, size = [j for j in places if sizes[j] <= FEW_ENTRIES], climber.subsample_size
    with Meter().running() as meter:
        rows, found = few, ends
        while True:
            found, entries = _scanned(climber, rows, found, entries, meter)
            if not entries or size >= n or meter.spent > cost.SCANS:
                break
            size = min(_GROWTH * size, n)
            rows = Landscape(job, climber.density(job.likelihood.subsample(size)), places)
            ends, found = [*ends, *found], [rows.climb(found[0].x)]
    return [
        *found[:_MOST_NOMINEES],
        *_in_conflict(climber, found[0], places),
        *(ends if rows is not few else [])[:_MOST_NOMINEES],
    ]


def _from_many_starts(climber: Climber, few: Landscape, theta: np.ndarray) -> list[End]:
    """Climb from the initial point, and from draws of the prior and their mirror images."""
    job, initial = climber.job, climber.initial
    is_moved = np.isin(np.arange(job.d), few.sharp)
    with Meter().running() as meter:
        first = [few.climb(x) for x in (theta, np.where(is_moved, initial, theta))]
        ends, starts = distinct(few, [], first), len(first)
        most = min(2 * cost.MOMENT * job.model.row_cost, cost.SCANS / 2)
        while starts < STARTS * len(ends) and meter.spent < most:
            nearby = initial + job.rng.uniform(-2, 2, job.d)  # as Stan would start
            draw = climber.prior_draws(1, starts)[0] if starts % STARTS != STARTS / 2 else nearby
            pair = [np.where(is_moved, climber.start(x), theta) for x in (draw, 2 * initial - draw)]
            ends, starts = distinct(few, ends, [*map(few.climb, pair)]), starts + 2
    return ends


def distinct(landscape: Landscape, known: list[End], ends: list[End]) -> list[End]:
    """Add ends to the known peaks, the highest first. Ends at one peak are equally high."""
    known = list(known)
    for end in ends:
        near = (k for k, peak in enumerate(known) if abs(peak.value - end.value) < 1)
        if (k := next((k for k in near if landscape.are_joined(end, known[k])), None)) is not None:
            known[k] = known[k]._replace(hits=known[k].hits + end.hits)
        elif end.converged or all(end.value > peak.value for peak in known):
            known.append(end)
    return sorted(known, key=lambda end: -end.value)


def _scanned(
    climber: Climber, rows: Landscape, ends: list[End], entries: list[int], meter: Meter
) -> tuple[list[End], list[int]]:
    """Scan from the best end. Return the ends, and the entries along which nothing stands out."""
    in_doubt, draws = [], climber.draws
    for j in entries:
        if (left := cost.SCANS - meter.spent) < 0:
            break
        best = ends[0]
        found = [scan(climber, rows, best.x, j, left / 2)]
        if found[0].peaks and found[0].prominence < LOST:
            # A climb may have widened or flattened the feature.
            other, share = best.x.copy(), climber.job.rng.uniform(0, 0.5)
            other[entries] = np.quantile(draws[:, entries], share, axis=0)
            found.append(scan(climber, rows, other, j, left / 4))
        # What a scan finds is no luck, so it counts as reached twice.
        climbed = [rows.climb(theta)._replace(hits=2) for x in found for theta in x.peaks]
        ends = distinct(rows, ends, climbed)
        in_doubt += [j] * bool(found[0].prominence < LOST or ends[0].value > best.value + 1)
    return ends, in_doubt


def _in_conflict(climber: Climber, best: End, places: np.ndarray) -> list[End]:
    """Where data and priors conflict, each has a mode: let first the one win, and then the other."""
    job, ends = climber.job, []
    for worth in _OVERWHELMING, _FEEBLE / max(job.model.n_rows, 1):
        density: Density = climber.density(job.likelihood.subsample(worth=worth))
        end = Landscape(job, density, places).climb(best.x, NO_GAIN * max(worth, NO_GAIN))
        ends.append(end._replace(hits=2))
    return ends
