"""The minibatch Barker test (Seita, Pan, Chen & Canny 2017)."""

import math
from functools import cache

import numpy as np
from scipy.optimize import nnls
from scipy.special import expit, ndtr

from pymc_tall.kernels.accept.acceptance import next_look
from pymc_tall.kernels.accept.decision import Decision


@cache
def correction() -> tuple[np.ndarray, np.ndarray]:
    """Return values and probabilities for X such that N(0, 1) + X is standard logistic.

    The paper solves this deconvolution by ridge regression and drops the negative masses.
    Non-negative least squares needs no such repair, and its error in the CDF is far smaller.
    """
    values, grid = np.linspace(-20, 20, 401), np.linspace(-30, 30, 601)  # tails under 1e-8
    masses = nnls(ndtr(grid[:, None] - values), expit(grid), maxiter=100_000)[0]
    return values, masses / masses.sum()


def barker_test(d: Decision, batch_size: int) -> bool:
    """Barker's rule accepts if Δ + logistic noise > 0. Let a minibatch supply part of that noise."""
    b, total, squares = 0, 0.0, 0.0
    while (stop := next_look(b, batch_size)) < d.n:
        terms = d.n * d.uniform(stop - b, replace=True)
        b, total, squares = stop, total + terms.sum(), squares + np.square(terms).sum()
        if not math.isfinite(squares):  # a row is impossible at the proposed point
            return False
        variance = max(squares / b - (total / b) ** 2, 0) / (b - 1)  # of the estimate of Δ
        if variance < 1:
            top_up, (values, masses) = math.sqrt(1 - variance) * d.rng.normal(), correction()
            cumulative = masses.cumsum()
            k = cumulative.searchsorted(cumulative[-1] * d.rng.random())
            return d.known + total / b + top_up + values[k] > 0
        if b >= 10 * batch_size and variance * b > 2 * d.n:  # it would take all the rows
            break
    return d.known + d.total() + d.rng.logistic() > 0
