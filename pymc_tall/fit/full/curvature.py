"""The effects' precision given the shared parameters."""

import numpy as np
from scipy import sparse

from pymc_tall.fit.full.structure import Structure
from pymc_tall.kernels.exact_rows import ExactRows
from pymc_tall.kernels.predictors import predictors
from pymc_tall.model.terms.term import Term
from pymc_tall.proxy.likelihood import kink_widths, smooth_derivatives

_CHUNK, _FEW_ROWS = 2**17, 4000  # at a time, to keep temporaries small; and to look for kinks
# An effect's curvature at one point may be 0 or negative, so it is held above this share of the sum
# of its parts' sizes; and its sd may grow by this factor from one estimate to the next.
_LEAST_CURVATURE, _MOST_GROWTH = 0.25, 30


def rows_curvature(term: Term, rows: ExactRows, phi: np.ndarray) -> sparse.csr_array:
    """Return minus the Hessian of some rows in the indexed coefficients."""
    slots, n, parts = term.design.indexed, len(rows.counts), []
    if not (len(slots) and n):
        return sparse.csr_array((len(phi), len(phi)))
    widths = kink_widths(term, rows.batch.select(np.arange(0, n, 1 + n // _FEW_ROWS)), phi)
    for start in range(0, n, _CHUNK):
        batch = rows.batch.select(np.arange(start, min(start + _CHUNK, n)))
        derivatives = smooth_derivatives(term, batch, predictors(term.design, batch, phi), widths)
        seconds = _concave(
            dict(zip(term.formula.pairs, derivatives[1 + term.design.n_predictors :]))
        )
        for s, (j, column) in enumerate(slots):
            scaled = -rows.counts[start : start + _CHUNK] * batch.columns[column]
            # One triangle is enough. The diagonal counts half.
            for t, (k, other) in enumerate(slots[: s + 1]):
                values = (
                    scaled * batch.columns[other] * seconds[min(j, k), max(j, k)] / (1 + (s == t))
                )
                parts.append((values, batch.indices[s], batch.indices[t]))
    values, first, second = map(np.concatenate, zip(*parts))
    half = sparse.csr_array((values, (first, second)), (len(phi), len(phi)))
    return half + half.T


def _concave(seconds: dict[tuple[int, int], np.ndarray]) -> dict[tuple[int, int], np.ndarray]:
    """Clip each row's second derivatives, so that it bends down in any pair of predictors."""
    roots = {j: np.sqrt(np.maximum(-values, 0)) for (j, k), values in seconds.items() if j == k}
    return {
        (j, k): values.clip(-roots[j] * roots[k], roots[j] * roots[k] * (j != k))
        for (j, k), values in seconds.items()
    }


def precision_at(
    structure: Structure,
    centre: np.ndarray,
    draw: np.ndarray,
    sds: np.ndarray,
    of_rows: sparse.csr_array,
) -> sparse.csr_array:
    """Return the effects' precision near a centre, given the last estimates of all sds."""
    jacobian, of_base = structure.averaged_slopes(centre, draw, sds)
    likelihood = sparse.csr_array(jacobian.T @ (of_rows @ jacobian))
    prior, diagonal = of_base.diagonal(), likelihood.diagonal() + of_base.diagonal()
    floor = _LEAST_CURVATURE * (np.abs(likelihood.diagonal()) + np.abs(prior))
    safe = np.maximum(diagonal, floor).clip((sds * _MOST_GROWTH) ** -2) * structure.is_effect
    # An entry of the base that only one of its two families could find is needed on both sides.
    mirrored = of_base.T - of_base.T.multiply(of_base != 0)
    precision = likelihood + of_base + mirrored + sparse.diags_array(safe - diagonal)

    return sparse.csr_array(precision)
