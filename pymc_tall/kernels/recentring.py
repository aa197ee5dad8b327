"""Coordinates in which a non-centred hierarchy on tall data is easy to sample.

When the rows pin down τ z_k, the posterior of (log τ, z_k) is a thin curved ridge that no metric
straightens. Chains move w_k = τ^c z_k instead, with c near 1 for a group with many rows and 0 for
one with few (Gorinova, Moore & Hoffman 2020). Any c gives the same posterior.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_tall._jit import inner_jit, jit


class Recentring(NamedTuple):
    """θ[child] = w[child] × exp(−exponent × w[parent]); all other coordinates are θ's own."""

    children: np.ndarray
    parents: np.ndarray
    exponents: np.ndarray


UNCHANGED = Recentring(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))


@jit
def rescaled(r: Recentring, at: np.ndarray, x: np.ndarray, sign: float) -> np.ndarray:
    """Return x with each child's entry times exp(−sign × exponent × at[parent]).

    For x = at, a sign of 1 takes w to θ, and −1 takes θ to w. With no children, it is x itself.
    """
    if not len(r.children):
        return x
    out, log_factor, factor = x.copy(), 0.0, 1.0
    for i in range(len(r.children)):
        wanted = -sign * r.exponents[i] * at[r.parents[i]]
        if wanted != log_factor:  # children are sorted, so most share their neighbour's
            log_factor, factor = wanted, math.exp(wanted)
        out[r.children[i]] *= factor
    return out


@inner_jit
def pull_back(r: Recentring, theta: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, float]:
    """Turn a gradient in θ into one in w, and return it with the log Jacobian."""
    out, log_jacobian = rescaled(r, theta, gradient, 1.0), 0.0
    for i in range(len(r.children)):
        child, parent = r.children[i], r.parents[i]
        out[parent] -= r.exponents[i] * (theta[child] * gradient[child] + 1)
        log_jacobian -= r.exponents[i] * theta[parent]
    return out, log_jacobian
