"""Coordinates for coefficients that each have a scale of their own, as under a horseshoe prior.

Let F be the base plus Σ_k (slope_k φ_k − curvature_k φ_k² / 2), which is roughly what the rows say of
each coefficient. Given all other parameters, F is Σ_j (c_j u_j − q_j u_j² / 2) in these effects u,
whether the model is centred or not. So chains move w, where

    u = m + s w,    m = c / q,    s = 1 / √q.

That is non-centred for a coefficient which its scale holds near 0, and centred for one that the rows
pin down. Hundreds of scales are too many for splines, so c and q come from the base at each gradient.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pymc_tall._jit import assign, inner_jit


class LocalScales(NamedTuple):
    """The effects, and the rows' part in F."""

    places: np.ndarray = np.empty(0, np.uint32)  # in θ
    slope: np.ndarray = np.empty(0)
    curvature: np.ndarray = np.empty(0)


class Functions(NamedTuple):
    """The compiled base; see ``density.py``."""

    coefficients: Any
    base: Any
    constants: np.ndarray


@inner_jit
def _gradient(f: Functions, local: LocalScales, theta: np.ndarray, u: np.ndarray) -> np.ndarray:
    """Return the gradient of F, with the effects at u. It is 0 if the model's graph raised."""
    theta, gradient, v = theta.copy(), np.zeros(len(theta)), local.slope.copy()
    for j in range(len(u)):
        theta[local.places[j]] = u[j]
    phi = f.coefficients(theta, f.constants)[0]
    for k in range(len(phi)):
        v[k] -= local.curvature[k] * phi[k]
    found = f.base(theta, v, f.constants)[1]
    for k in range(len(found)):
        gradient[k] = found[k]
    return gradient


@inner_jit
def place(f: Functions, local: LocalScales, w: np.ndarray, kept: np.ndarray) -> None:
    """Write w, θ, m and s in the rows of ``kept``, unless they are for this w already."""
    last, theta, m, s, n, same = kept[0], kept[1], kept[2], kept[3], len(local.places), 0
    while same < len(w) and w[same] == last[same]:
        same += 1
    if same < len(w):
        assign(last, w)
        assign(theta, w)
        at_0, at_1 = _gradient(f, local, w, np.zeros(n)), _gradient(f, local, w, np.full(n, 1.0))
        for j in range(n):
            k = local.places[j]
            q = at_0[k] - at_1[k]
            m[j], s[j] = (at_0[k] / q, 1 / math.sqrt(q)) if 0 < q < math.inf else (0.0, 1.0)
            theta[k] = m[j] + s[j] * w[k]


@inner_jit
def pull_back(f: Functions, local: LocalScales, kept: np.ndarray, gradient: np.ndarray) -> float:
    """Turn a gradient t in θ into one in w, of the density of w. Return the log Jacobian.

    Any other parameter gains Σ_j t_j ∂u_j + ∂ log s_j = Σ_j δ_j (∂c_j − ū_j ∂q_j) − s_j² ∂q_j / 2, with
    δ = s² t and ū = (u + m) / 2. As F is quadratic, that is ∂F(a + σ) + ∂F(a − σ) − 2 ∂F(b), where a
    and b are ū ± δ / 4, and σ = s / √2.
    """
    theta, m, s, places, n = kept[1], kept[2], kept[3], local.places, len(local.places)
    points, own, log_jacobian = np.empty((3, n)), np.empty(n), 0.0
    for j in range(n):
        own[j], log_jacobian = s[j] * gradient[places[j]], log_jacobian + math.log(s[j])
        middle, quarter, sigma = (theta[places[j]] + m[j]) / 2, s[j] * own[j] / 4, s[j] / 2**0.5
        points[0, j], points[1, j] = middle + quarter + sigma, middle + quarter - sigma
        points[2, j] = middle - quarter
    for row in range(3):
        found = _gradient(f, local, theta, points[row])
        for k in range(len(gradient)):
            gradient[k] += (1 if row < 2 else -2) * found[k]
    for j in range(n):
        gradient[places[j]] = own[j]
    return log_jacobian
