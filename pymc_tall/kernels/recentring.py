"""Coordinates in which a hierarchy on tall data is easy to sample.

An effect's precision P, given all else, changes with its scale τ: it is 1 + hτ² in a non-centred
model and 1/τ² + h in a centred one, where h comes from its rows. That makes a thin ridge or a funnel,
which no metric straightens. Chains move w = θ √P instead, whose spread does not change. So a group
with many rows is centred, and one with few is not (Papaspiliopoulos, Roberts & Sköld 2007). Any such
change of coordinates gives the same posterior.
"""

import math
from typing import NamedTuple

import numpy as np

from pymc_tall._jit import inner_jit, jit, total
from pymc_tall.formula.vector import log


class Run(NamedTuple):
    """Consecutive effects whose precision is multiplied by 1 + part × (exp(rate × δ) − 1).

    δ is the distance of their parent from its origin.
    """

    parent: int
    first: int
    rate: float
    parts: np.ndarray  # from 0 to 1, for each effect


class Recentring(NamedTuple):
    """θ = centres + (w − centres) / √(the product over all runs). Parents are left as they are."""

    runs: np.ndarray  # (runs, 3): the parent, the first effect, and their number
    origins: np.ndarray  # for each run
    rates: np.ndarray
    parts: np.ndarray  # of all runs, end to end
    centres: np.ndarray  # for each parameter

    @classmethod
    def of(cls, runs: list[Run], origin: np.ndarray, centres: np.ndarray) -> "Recentring":
        """Join runs. Where the parents are as in ``origin``, w is θ."""
        table = np.array([(r.parent, r.first, len(r.parts)) for r in runs], np.int64).reshape(-1, 3)
        parts = np.concatenate([np.empty(0), *(run.parts for run in runs)])
        return cls(
            table, origin[table[:, 0]], np.array([run.rate for run in runs], float), parts, centres
        )

    def to_model(self, w: np.ndarray) -> np.ndarray:
        """Return θ."""
        return rescaled(self, w, factors(self, w)) if len(self.runs) else w

    def from_model(self, theta: np.ndarray) -> np.ndarray:
        """Return w."""
        return rescaled(self, theta, 1 / factors(self, theta))


UNCHANGED = Recentring.of([], np.empty(0), np.empty(0))


@jit
def factors(r: Recentring, at: np.ndarray) -> np.ndarray:
    """Return dθ/dw for each parameter; with no runs, an empty array."""
    out, start = np.ones(len(at) if len(r.runs) else 0), 0
    for k in range(len(r.runs)):
        growth = math.exp(r.rates[k] * (at[r.runs[k, 0]] - r.origins[k]))
        effects, parts = out[r.runs[k, 1] :], r.parts[start : start + r.runs[k, 2]]
        for i in range(len(parts)):
            effects[i] *= 1 - parts[i] + parts[i] * growth
        start += len(parts)
    for i in range(len(out)):
        out[i] = 1 / math.sqrt(out[i])
    return out


@jit
def rescaled(r: Recentring, x: np.ndarray, by: np.ndarray) -> np.ndarray:
    """Return x, with its distances from the centres multiplied ``by`` the factors."""
    if not len(by):
        return x
    out, centres = np.empty(len(x)), r.centres
    for i in range(len(x)):
        out[i] = centres[i] + (x[i] - centres[i]) * by[i]
    return out


@inner_jit
def pull_back(r: Recentring, theta: np.ndarray, by: np.ndarray, gradient: np.ndarray) -> float:
    """Turn a gradient in θ into one in w, in place, and return the log Jacobian."""
    by_log_factor, terms, centres, start = np.empty(len(by)), np.empty(len(by)), r.centres, 0
    for i in range(len(by)):
        by_log_factor[i] = (theta[i] - centres[i]) * gradient[i] + 1
        gradient[i] *= by[i]
    for k in range(len(r.runs)):
        growth = math.exp(r.rates[k] * (theta[r.runs[k, 0]] - r.origins[k]))
        effects, parts = by_log_factor[r.runs[k, 1] :], r.parts[start : start + r.runs[k, 2]]
        for i in range(len(parts)):
            terms[i] = effects[i] * parts[i] / (1 - parts[i] + parts[i] * growth)
        gradient[r.runs[k, 0]] -= r.rates[k] * growth / 2 * total(terms[: len(parts)])
        start += len(parts)
    for i in range(len(by)):
        terms[i] = log(by[i])
    return total(terms)
