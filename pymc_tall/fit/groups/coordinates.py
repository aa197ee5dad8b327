"""Fit a ``Recentring`` to the way that the effects' precision changes with each shared parameter.

That change is all that it needs, so nothing here has to know what a scale is.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np
from scipy import sparse

from pymc_tall.fit.groups.structure import Structure
from pymc_tall.kernels.propose.basis import Basis
from pymc_tall.kernels.recentring import Floor, Recentring, Run

_SHIFT = 0.2  # of a shared parameter: in its sds
# If a parent's sd changes log precisions by c, recentring saves Σc²/2 of its own precision.
_WORTHWHILE = 0.04
_FASTEST = 4.0  # rate, unless the changes need more. A log scale has 2, and a log variance 1
_FARTHEST = 10  # prior sds: a prior that hardly curves has no mean to be found from its slope
# A floor's knee is this share of the scale, and this share of its sd. A sharper one shortens steps.
_KNEE, _KNEE_IN_SDS = 0.25, 0.5
_HIGHEST_KNEE = 100.0  # by then w is log τ wherever chains go


def coordinates_at(
    structure: Structure,
    theta: np.ndarray,
    sds: np.ndarray,
    of_rows: np.ndarray,
    precision: np.ndarray,
    basis: Basis,
) -> Recentring:
    """Return coordinates near θ, from the diagonals of the rows' curvature and of the precision."""
    jacobian, of_base = structure.slopes(theta, sds)
    likelihood, prior = of_rows @ jacobian.power(2), of_base.diagonal()
    # Effects are scaled about their prior means, as in mu + tau * z.
    gradient = structure.outputs(theta)[-len(theta) :]
    centres = np.where(gradient**2 < _FARTHEST**2 * prior, theta + gradient / prior, theta)

    # The share of an effect's precision that is left when the finer ones give way.
    own = basis.sparse.diagonal()
    left = np.nan_to_num(1 / (precision * own**2), nan=1, posinf=1).clip(1e-9, 1)
    here = np.array([likelihood, np.abs(prior)])
    runs = list(_runs(structure, theta, sds, of_rows, here, left))
    is_scaled = np.zeros(len(theta), bool)
    for run in runs:
        is_scaled[run.first : run.first + len(run.parts)] = True
    ties = (basis.sparse @ sparse.diags_array(np.where(is_scaled, 1 / own, 0))).tocoo()
    ties.data[ties.row == ties.col] = 0
    ties.eliminate_zeros()
    return Recentring.of(runs, theta, centres, _floors(runs, theta, sds), ties)


def _runs(
    structure: Structure,
    theta: np.ndarray,
    sds: np.ndarray,
    of_rows: np.ndarray,
    here: np.ndarray,
    left: np.ndarray,
) -> Iterator[Run]:
    """``here`` has the rows' part of each precision, and the base's."""

    def change(parent: int, shift: float, families: list[int]) -> np.ndarray:
        """Return the changes in those two, as shares of the precision."""
        shifted = theta.copy()
        shifted[parent] += shift
        jacobian, of_base = structure.slopes(shifted, sds, families)
        there = np.array([of_rows @ jacobian.power(2), np.abs(of_base.diagonal())])
        shares = (there - here) / here.sum(axis=0)
        return np.where(there.any(axis=0) & np.isfinite(shares), shares, 0)

    outputs, rows_share = structure.outputs(theta), np.nan_to_num(here[0] / here.sum(axis=0))
    for parent in structure.shared:
        shift, shifted = _SHIFT * sds[parent], theta.copy()
        shifted[parent] += shift
        if not (families := structure.moved_families(structure.outputs(shifted) != outputs)):
            continue
        up, down = (change(parent, s, families) for s in (shift, -shift))
        for block, sign in product(structure.blocks, (1, -1)):
            both = sign * (up - down)[:, block] / 2
            changes = np.maximum(both.sum(axis=0), 0)
            if changes @ changes > _WORTHWHILE * _SHIFT**2:
                # For a + b exp(rate × δ), the second difference over the first is the rate.
                rate = (changes @ (up + down)[:, block].sum(axis=0)) / (changes @ changes)
                rate = float(np.clip(rate, changes.max(), max(_FASTEST * shift, changes.max())))
                by_rows = both[0].clip(0, changes) / rate
                lifts = np.nan_to_num(by_rows / rows_share[block]).clip(0, 1)
                # Giving way takes from the rows' part, and leaves the prior's.
                taken = np.minimum(1 - left[block], rows_share[block])
                parts = ((changes / rate - lifts * taken) / left[block]).clip(0, 1)
                yield Run(parent, block.start, sign * rate / shift, parts, lifts)


def _floors(runs: list[Run], theta: np.ndarray, sds: np.ndarray) -> list[Floor]:
    """Where rows say little of each effect, the posterior is straight in τ, and else in log τ."""
    floors = {}
    for run in sorted(runs, key=lambda run: run.parts @ run.parts):  # the weightiest comes last
        if not run.parts.any():
            continue
        is_lifted = np.average(run.lifts, weights=run.parts) > 0.5
        of_prior = (1 - run.parts if is_lifted else run.parts)[run.parts > 0].mean()
        power = run.rate / 2 if is_lifted else -run.rate / 2
        knee = max(_KNEE / of_prior**2, _KNEE_IN_SDS * abs(power) * sds[run.parent])
        floors[run.parent] = Floor(run.parent, theta[run.parent], power, min(knee, _HIGHEST_KNEE))
    return list(floors.values())
