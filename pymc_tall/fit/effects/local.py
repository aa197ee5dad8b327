"""Find the coefficients that each have a scale of their own, and what the rows say of them."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import sparse

from pymc_tall.fit.job import Job
from pymc_tall.fit.probing import FEW_ENTRIES, FEWEST_EFFECTS, NUDGE, ROUNDING
from pymc_tall.kernels.density import add_base, coefficients_at
from pymc_tall.kernels.local_scales import LocalScales

if TYPE_CHECKING:
    from pymc_tall.fit.search.mode import Mode


class Local(NamedTuple):
    """Marks on θ."""

    is_effect: np.ndarray
    is_scale: np.ndarray


def find_local(job: Job) -> Local:
    """Find variables that give dense coefficients, and whose precisions a long variable sets.

    They are those in which F of ``kernels/local_scales.py`` is a sum of squares, one for each entry.
    """
    parameters, prior, rng = job.model.parameters, job.model.base.prior, np.random.default_rng(0)
    found, theta = Local(*np.zeros((2, job.d), bool)), rng.normal(parameters.initial, NUDGE)
    each = (parameters.marks([name]) for name in parameters.blocks)
    blocks = [marks for marks in each if marks.sum() >= FEWEST_EFFECTS]

    def gradient(theta: np.ndarray, is_own: np.ndarray, u: np.ndarray | float) -> np.ndarray:
        theta, result = np.where(is_own, u, theta), np.full(job.d, np.nan)
        add_base(prior, theta, -coefficients_at(prior, theta), result)
        return result[is_own]

    def precisions(theta: np.ndarray, is_own: np.ndarray) -> np.ndarray:
        return gradient(theta, is_own, 0.0) - gradient(theta, is_own, 1.0)

    for block in blocks if len(blocks) > 1 and not parameters.is_discrete.any() else []:
        joined, u = found.is_effect | block, rng.normal(size=job.d)
        moved = coefficients_at(prior, theta + block * u) != coefficients_at(prior, theta)
        q, at_0 = precisions(theta, joined), gradient(theta, joined, 0.0)
        error = abs(gradient(theta, joined, u) - at_0 + q * u[joined])
        if not (moved.any() and job.is_dense[moved].all() and (error < ROUNDING * q).all()):
            continue
        for other in blocks:  # splines serve a few scales that many effects share
            if other.sum() >= min(block.sum() - 1, FEW_ENTRIES + 1) and not joined[other].any():
                change = precisions(theta + NUDGE * other * u, joined) - q
                if (abs(change) > ROUNDING * q)[block[joined]].any():
                    found = Local(joined, found.is_scale | other)
    return found


def fit_local(job: Job, mode: "Mode", local: Local) -> LocalScales:
    """Give each dense coefficient the Gaussian that the rows alone would, with the others unknown."""
    if not local.is_effect.any():
        return LocalScales()
    (_, anchor, expansion), dense = mode.peak, np.flatnonzero(job.is_dense)
    precision = -sparse.csr_array(expansion.hessian)[dense][:, dense].toarray()
    sd = np.nan_to_num(precision.diagonal() ** -0.5, posinf=0)  # so that units do not matter
    covariance = np.linalg.pinv(precision * np.outer(sd, sd), hermitian=True) * np.outer(sd, sd)
    slope, curvature = np.zeros((2, len(anchor)))
    curvature[dense] = np.nan_to_num(1 / abs(covariance.diagonal()), posinf=0)
    slope[dense] = curvature[dense] * (anchor[dense] + covariance @ expansion.gradient[dense])
    return LocalScales(np.flatnonzero(local.is_effect).astype(np.uint32), slope, curvature)
