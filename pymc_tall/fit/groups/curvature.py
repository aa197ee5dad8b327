"""The effects' precision given the shared parameters, and how it changes with each of those.

That change is all that ``kernels.recentring`` needs, so nothing here has to know what a scale is.
"""

from itertools import product

import numpy as np
from scipy import sparse

from pymc_tall.fit.groups.structure import Structure
from pymc_tall.kernels.exact_rows import ExactRows
from pymc_tall.kernels.predictors import predictors
from pymc_tall.kernels.recentring import Recentring, Run
from pymc_tall.model.terms.term import Term
from pymc_tall.proxy.likelihood import kink_widths, smooth_derivatives

_CHUNK, _FEW_ROWS = 2**17, 4000  # at a time, to keep temporaries small; and to look for kinks
# An effect's curvature at one point may be 0 or negative, so it is held above this share of the sum
# of its parts' sizes; and its sd may grow by this factor from one estimate to the next.
_LEAST_CURVATURE, _MOST_GROWTH = 0.25, 30
_SHIFT = 0.2  # of a shared parameter: in its sds
# If a parent's sd changes log precisions by c, recentring saves Σc²/2 of its own precision.
_WORTHWHILE = 0.04
_FASTEST = 4.0  # rate, unless the changes need more. A log scale has 2, and a log variance 1


def rows_curvature(term: Term, rows: ExactRows, phi: np.ndarray) -> sparse.csr_array:
    """Return minus the Hessian of some rows in the indexed coefficients."""
    slots, n, parts = term.design.indexed, len(rows.counts), []
    if not (len(slots) and n):
        return sparse.csr_array((len(phi), len(phi)))
    widths = kink_widths(term, rows.batch.select(np.arange(0, n, 1 + n // _FEW_ROWS)), phi)
    for start in range(0, n, _CHUNK):
        batch = rows.batch.select(np.arange(start, min(start + _CHUNK, n)))
        derivatives = smooth_derivatives(term, batch, predictors(term.design, batch, phi), widths)
        seconds = dict(zip(term.formula.pairs, derivatives[1 + term.design.n_predictors :]))
        for s, (j, column) in enumerate(slots):
            scaled = -rows.counts[start : start + _CHUNK] * batch.columns[column]
            for t, (k, other) in enumerate(
                slots[: s + 1]
            ):  # one triangle; the diagonal counts half
                values = (
                    scaled * batch.columns[other] * seconds[min(j, k), max(j, k)] / (1 + (s == t))
                )
                parts.append((values, batch.indices[s], batch.indices[t]))
    values, first, second = map(np.concatenate, zip(*parts))
    half = sparse.csr_array((values, (first, second)), (len(phi), len(phi)))
    return half + half.T


def curvature_at(
    structure: Structure, theta: np.ndarray, sds: np.ndarray, of_rows: sparse.csr_array
) -> tuple[sparse.csr_array, Recentring]:
    """Return the effects' precision and coordinates near θ, given the last estimates of all sds."""
    jacobian, of_base = structure.slopes(theta, sds)
    likelihood = sparse.csr_array(jacobian.T @ (of_rows @ jacobian))
    prior, diagonal = of_base.diagonal(), likelihood.diagonal() + of_base.diagonal()
    floor = _LEAST_CURVATURE * (np.abs(likelihood.diagonal()) + np.abs(prior))
    safe = np.maximum(diagonal, floor).clip((sds * _MOST_GROWTH) ** -2) * structure.is_effect
    # An entry of the base that only one of its two families could find is needed on both sides.
    mirrored = of_base.T - of_base.T.multiply(of_base != 0)
    precision = likelihood + of_base + mirrored + sparse.diags_array(safe - diagonal)

    # Effects are scaled about their prior means, as in mu + tau * z. A prior that hardly curves
    # has no mean to be found that way.
    gradient = structure.outputs(theta)[-len(theta) :]
    centres = np.where(gradient**2 < 100 * prior, theta + gradient / prior, theta)
    runs = _runs(structure, theta, sds, np.abs(of_rows.diagonal()))
    return sparse.csr_array(precision), Recentring.of(runs, theta, centres)


def _runs(
    structure: Structure, theta: np.ndarray, sds: np.ndarray, of_rows: np.ndarray
) -> list[Run]:
    def diagonal(parent: int, shift: float, families: list[int] | None) -> np.ndarray:
        shifted = theta.copy()
        shifted[parent] += shift
        jacobian, of_base = structure.slopes(shifted, sds, families)
        return of_rows @ jacobian.power(2) + np.abs(of_base.diagonal())

    outputs, here, runs = structure.outputs(theta), diagonal(0, 0, None), []
    for parent in structure.shared:
        shift, shifted = _SHIFT * sds[parent], theta.copy()
        shifted[parent] += shift
        if not (families := structure.moved_families(structure.outputs(shifted) != outputs)):
            continue
        ratios = np.array([diagonal(parent, s, families) / here for s in (shift, -shift)])
        up, down = np.where((ratios > 0) & np.isfinite(ratios), ratios - 1, 0)
        for block, sign in product(structure.blocks, (1, -1)):
            changes = np.maximum(sign * (up - down)[block] / 2, 0)
            if changes @ changes > _WORTHWHILE * _SHIFT**2:
                # For a + b exp(rate × δ), the second difference over the first is the rate.
                rate = (changes @ (up + down)[block]) / (changes @ changes)
                rate = float(np.clip(rate, changes.max(), max(_FASTEST * shift, changes.max())))
                runs.append(Run(parent, block.start, sign * rate / shift, changes / rate))
    return runs
