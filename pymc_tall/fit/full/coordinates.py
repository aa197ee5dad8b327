"""Fit a ``Recentring`` to the way that the effects' precision changes with each shared parameter.

That change is all that it needs, so nothing here has to know what a scale is.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_tall.fit.full.structure import Structure
from pymc_tall.kernels.propose.sparse_metric import SparseMetric
from pymc_tall.kernels.recentring import Floor, Links, Recentring, Run

_SHIFT = 0.2  # of a shared parameter: in its sds
# If a parent's sd changes log precisions by c, recentring saves Σc²/2 of its own precision.
_WORTHWHILE = 0.04
# A log precision is assumed to change at most this fast with its parent, unless it is seen to change
# faster. The rate is 2 for a log scale, and 1 for a log variance.
_FASTEST = 4.0
_FARTHEST = 10  # prior sds: a prior that hardly curves has no mean to be found from its slope
# A floor's corner is this share of the scale, and this share of its sd. A sharper one shortens steps.
_CORNER, _CORNER_IN_SDS = 0.25, 0.5
_HIGHEST_CORNER = 100.0  # by then w is log τ wherever chains go


class _Change(NamedTuple):
    """What a shift of one shared parameter, up and then down, does to the effects."""

    parent: int
    shift: float
    rows: np.ndarray  # (2, d): to the rows' part of each precision
    prior: np.ndarray  # (2, d): to the base's part


def coordinates_at(
    structure: Structure,
    centre: np.ndarray,
    draw: np.ndarray,
    sds: np.ndarray,
    of_rows: np.ndarray,
    precision: np.ndarray,
    metric: SparseMetric,
) -> Recentring:
    """Return coordinates near a centre. The rows' curvature and the precision are diagonals."""

    def parts(step: np.ndarray, families: list[int] | None = None) -> tuple[np.ndarray, np.ndarray]:
        jacobian, of_base = structure.averaged_slopes(centre + step, draw + step, sds, families)
        return of_rows @ jacobian.power(2), np.abs(of_base.diagonal())

    d, own = len(centre), metric.sparse.diagonal()
    (rows, prior), outputs = parts(0 * centre), structure.outputs(centre)
    # The share of an effect's precision that is left when the finer ones give way.
    left = np.nan_to_num(1 / (precision * own**2), nan=1, posinf=1).clip(1e-9, 1)
    runs, mean_slopes, sums = [], [sparse.csc_array((d, 0))], np.zeros((2, d))
    for parent in structure.shared:
        step = np.zeros(d)
        step[parent] = _SHIFT * sds[parent]
        up, down = structure.outputs(centre + step), structure.outputs(centre - step)
        slope, found = np.nan_to_num(up - down)[-d:] / 2 * structure.is_effect, []
        if families := structure.moved_families(up != outputs):
            there = np.array([parts(step, families), parts(-step, families)]).swapaxes(0, 1)
            changes = np.where(there.any(axis=0), np.nan_to_num(there - [[rows], [prior]]), 0)
            change = _Change(int(parent), step[parent], *changes)
            runs += (found := list(_runs(structure, change, rows, prior, left)))
        if found:
            sums += (steeper := (change.prior[0] - change.prior[1]) / 2) * np.array(
                [slope, steeper]
            )
        mean_slope = (
            0 * slope if found else np.nan_to_num(slope / step[parent] / prior, posinf=0, neginf=0)
        )
        mean_slopes.append(sparse.csc_array(mean_slope[:, None]))

    # Effects are scaled about their prior means. Only there does a scale leave the slope as it is.
    distance = np.where(sums[1] > 0, sums[0] / sums[1], outputs[-d:] / prior)
    is_scaled = np.zeros(d, bool)
    for run in runs:
        is_scaled[run.first : run.first + len(run.parts)] |= run.parts > 0
    shifts = np.where(is_scaled & (distance**2 * prior < _FARTHEST**2), -distance, 0)
    offsets = metric.sparse - sparse.diags_array(own)
    offsets = Links.of(offsets @ sparse.diags_array(np.where(is_scaled, 1 / own, 0)))
    links = Links.of(sparse.diags_array(1.0 * is_scaled) @ sparse.hstack(mean_slopes))
    links = links._replace(sources=structure.shared[links.sources].astype(np.uint32))
    return Recentring.of(
        runs, centre, centre - shifts, shifts, _floors(runs, centre, sds), offsets, links
    )


def _runs(
    structure: Structure, change: _Change, rows: np.ndarray, prior: np.ndarray, left: np.ndarray
) -> Iterator[Run]:
    """Yield a run for each variable whose precisions rise with a parent, or fall."""
    whole = np.where(rows + prior > 0, rows + prior, np.inf)
    (up, down), rows_share = (change.rows + change.prior) / whole, rows / whole
    by_rows, shift = (change.rows[0] - change.rows[1]) / 2 / whole, change.shift
    for block, sign in product(structure.blocks, (1, -1)):
        changes = np.maximum(sign * (up - down)[block] / 2, 0)
        if changes @ changes > _WORTHWHILE * _SHIFT**2:
            # For a + b exp(rate × δ), the second difference over the first is the rate.
            rate = (changes @ (up + down)[block]) / (changes @ changes)
            rate = float(np.clip(rate, changes.max(), max(_FASTEST * shift, changes.max())))
            row_parts = (sign * by_rows[block]).clip(0, changes) / rate / rows_share[block]
            row_parts = np.nan_to_num(row_parts).clip(0, 1)
            # Giving way takes from the rows' part, and leaves the prior's.
            taken = np.minimum(1 - left[block], rows_share[block])
            parts = ((changes / rate - row_parts * taken) / left[block]).clip(0, 1)
            yield Run(change.parent, block.start, sign * rate / shift, parts, row_parts)


def _floors(runs: list[Run], theta: np.ndarray, sds: np.ndarray) -> list[Floor]:
    """Where rows say little of each effect, the posterior is straight in τ, and else in log τ."""
    floors = {}
    for run in sorted(runs, key=lambda run: run.parts @ run.parts):  # the weightiest comes last
        if not run.parts.any():
            continue
        is_non_centred = np.average(run.row_parts, weights=run.parts) > 0.5
        of_prior = (1 - run.parts if is_non_centred else run.parts)[run.parts > 0].mean()
        power = run.rate / 2 if is_non_centred else -run.rate / 2
        corner = max(_CORNER / of_prior**2, _CORNER_IN_SDS * abs(power) * sds[run.parent])
        floors[run.parent] = Floor(
            run.parent, theta[run.parent], power, min(corner, _HIGHEST_CORNER)
        )
    return list(floors.values())
