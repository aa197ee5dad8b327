"""Coordinates in which a hierarchy on tall data is easy to sample.

An effect's precision P, given all else, changes with its scale τ: it is 1 + hτ² in a non-centred
model and 1/τ² + h in a centred one, where h comes from its rows. That makes a thin ridge or a funnel,
which no metric straightens. Chains move w = θ √P instead, whose spread does not change. So a group
with many rows is centred, and one with few is not (Papaspiliopoulos, Roberts & Sköld 2007).

More is needed where a scale may be near 0. The effects' means shrink with it, towards a prior mean
that other parameters move. Finer effects that are nested in them give way, so that the rows see no
change. And chains move τ itself, not its logarithm, down to a soft floor. Any such change of
coordinates gives the same posterior.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pymc_tall._jit import assign, inner_jit, jit, total
from pymc_tall.formula.vector import log, logaddexp


class Run(NamedTuple):
    """Consecutive effects whose precision is multiplied by 1 + part × (exp(rate × δ) − 1).

    δ is the distance of their parent from its origin.
    """

    parent: int
    first: int
    rate: float
    parts: np.ndarray  # from 0 to 1, for each effect
    row_parts: np.ndarray  # likewise for the square of what it does to the rows: 1 if non-centred


class Floor(NamedTuple):
    """A parent is origin + log(τ) / power, where τ is 1 at the origin, and a softplus of w."""

    parent: int
    origin: float
    power: float
    corner: float  # below this τ, w is like log τ; above it, like τ


class Links(NamedTuple):
    """The entries of a sparse matrix."""

    targets: np.ndarray
    sources: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, matrix: Any) -> "Links":
        """Take them from a SciPy array."""
        entries = matrix.tocoo()
        kept = entries.data != 0
        targets, sources = (x[kept].astype(np.uint32) for x in entries.coords)
        return cls(targets, sources, entries.data[kept])


_NO_LINKS = Links(np.empty(0, np.uint32), np.empty(0, np.uint32), np.empty(0))


class Recentring(NamedTuple):
    """θ = centres + (w − centres) / √(the product over all runs), but for the further changes."""

    runs: np.ndarray  # (runs, 3): the parent, the first effect, and their number
    rates: np.ndarray
    parts: np.ndarray  # of all runs, end to end
    row_parts: np.ndarray
    origin: np.ndarray  # a typical θ. Where the shared parameters are as in it, w is θ
    centres: np.ndarray  # the prior means
    shifts: np.ndarray  # from those to the posterior means; empty if there are no further changes
    floors: np.ndarray  # (floors, 4)
    offsets: Links  # the step of a fine effect that offsets a unit step of a coarser one
    mean_slopes: Links  # the slope of an effect's prior mean in a shared parameter

    @classmethod
    def of(
        cls,
        runs: list[Run],
        origin: np.ndarray,
        centres: np.ndarray,
        shifts: np.ndarray = _NO_LINKS.values,
        floors: Sequence[Floor] = (),
        offsets: Links = _NO_LINKS,
        mean_slopes: Links = _NO_LINKS,
    ) -> "Recentring":
        """Join runs."""
        return cls(
            np.array([(r.parent, r.first, len(r.parts)) for r in runs], np.int64).reshape(-1, 3),
            np.array([run.rate for run in runs], float),
            np.concatenate([np.empty(0), *(run.parts for run in runs)]),
            np.concatenate([np.empty(0), *(run.row_parts for run in runs)]),
            origin,
            centres,
            shifts,
            np.array(floors, float).reshape(-1, 4),
            offsets,
            mean_slopes,
        )

    def to_model(self, w: np.ndarray) -> np.ndarray:
        """Return θ."""
        return push_forward(self, w)[0] if len(self.runs) else w

    def from_model(self, theta: np.ndarray) -> np.ndarray:
        """Return w."""
        if not len(self.runs):
            return theta
        w = theta.copy()
        for parent, origin, power, corner in self.floors:
            zero, slope = _floor_constants.py_func(power, corner)
            over = np.exp(power * (theta[int(parent)] - origin)) / corner
            w[int(parent)] = origin + (over + np.log(-np.expm1(-over)) - zero) / slope
        is_effect = np.isin(np.arange(len(w)), self.floors[:, 0], invert=True)
        levels = _DEEPEST if len(self.offsets.values) else 1
        for _ in range(levels):  # each round solves one more
            now, by, _ = push_forward(self, w)
            w += is_effect * (theta - now) / by
        return w


_DEEPEST = 20  # levels of nesting
UNCHANGED = Recentring.of([], np.empty(0), np.empty(0))


@inner_jit
def _floor_constants(power: float, corner: float) -> tuple[float, float]:
    """Return the softplus's argument at the origin and its slope, so that w is θ to first order."""
    steepness = -math.expm1(-1 / corner)
    return 1 / corner + math.log(steepness), power / (corner * steepness)


@jit
def on_floor(floor: np.ndarray, w: float) -> tuple[float, float, float]:
    """Return θ, dθ/dw, and the slope of its logarithm."""
    origin, power, corner = floor[1], floor[2], floor[3]
    zero, slope = _floor_constants(power, corner)
    x = zero + slope * (w - origin)
    soft, steepness = logaddexp(x, 0.0), 1 / (1 + math.exp(-x))
    bend = slope * (1 - steepness - steepness / soft)
    return origin + math.log(corner * soft) / power, slope / power * steepness / soft, bend


@inner_jit
def _root_products(r: Recentring, shares: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Return 1 / √Π (1 + share × (exp(rate × δ) − 1)), over the runs that hold each parameter."""
    out, start = np.ones(len(at)), 0
    for k in range(len(r.runs)):
        growth = math.exp(r.rates[k] * (at[r.runs[k, 0]] - r.origin[r.runs[k, 0]]))
        effects, parts = out[r.runs[k, 1] :], shares[start : start + r.runs[k, 2]]
        for i in range(len(parts)):
            effects[i] *= 1 - parts[i] + parts[i] * growth
        start += len(parts)
    for i in range(len(out)):
        out[i] = 1 / math.sqrt(out[i])
    return out


@inner_jit
def _add_to_parents(
    r: Recentring, shares: np.ndarray, at: np.ndarray, by_log: np.ndarray, gradient: np.ndarray
) -> None:
    """Pass a gradient in the logarithms of ``_root_products`` on to the parents."""
    terms, start = np.empty(len(at)), 0
    for k in range(len(r.runs)):
        growth = math.exp(r.rates[k] * (at[r.runs[k, 0]] - r.origin[r.runs[k, 0]]))
        effects, parts = by_log[r.runs[k, 1] :], shares[start : start + r.runs[k, 2]]
        for i in range(len(parts)):
            terms[i] = effects[i] * parts[i] / (1 - parts[i] + parts[i] * growth)
        gradient[r.runs[k, 0]] -= r.rates[k] * growth / 2 * total(terms[: len(parts)])
        start += len(parts)


@jit
def push_forward(r: Recentring, w: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return θ, and for each effect b = dθ/dw and g, the factor by which the rows see more of it.

    A scale with a floor is ``on_floor`` of its w. Effect i, with prior mean c and shift p, is

        θᵢ = cᵢ + bᵢ [wᵢ − cᵢ + (gᵢ − 1) pᵢ + Σⱼ Oᵢⱼ (gⱼ − 1) (wⱼ − cⱼ + gⱼ pⱼ)] + (1 − bᵢ) Σₛ Mᵢₛ δₛ

    Here b is ``_root_products`` of the parts, and g is b over that of the rows' parts. O holds the
    offsets for coarser effects j, M the mean slopes, and δₛ is a shared parameter less its origin.
    """
    theta, centres, shifts = np.empty(len(w)), r.centres, r.shifts
    assign(theta, w)
    for k in range(len(r.floors)):
        parent = int(r.floors[k, 0])
        theta[parent] = on_floor(r.floors[k], w[parent])[0]
    by = _root_products(r, r.parts, theta)
    gain = _root_products(r, r.row_parts, theta) if len(shifts) else theta[:0]
    for i in range(len(gain)):
        gain[i] = by[i] / gain[i]
        theta[i] += (gain[i] - 1) * shifts[i]
    fine, coarse, offsets = r.offsets
    for t in range(len(offsets)):
        c = coarse[t]
        theta[fine[t]] += offsets[t] * (gain[c] - 1) * (w[c] - centres[c] + gain[c] * shifts[c])
    for i in range(len(w)):
        theta[i] = centres[i] + (theta[i] - centres[i]) * by[i]
    effects, shared, mean_slopes = r.mean_slopes
    for t in range(len(mean_slopes)):
        theta[effects[t]] += (
            (1 - by[effects[t]]) * mean_slopes[t] * (w[shared[t]] - r.origin[shared[t]])
        )
    return theta, by, gain


@inner_jit
def pull_back(
    r: Recentring,
    w: np.ndarray,
    pushed: tuple[np.ndarray, np.ndarray, np.ndarray],
    gradient: np.ndarray,
) -> float:
    """Turn a gradient in θ into one in w, in place, and return the log Jacobian."""
    (theta, by, gain), centres, shifts = pushed, r.centres, r.shifts
    by_log, asked = np.empty(len(w)), np.zeros(len(gain))  # by_log: the gradient in log(by)
    for i in range(len(w)):
        by_log[i] = (theta[i] - centres[i]) * gradient[i] + 1
    effects, shared, mean_slopes = r.mean_slopes
    for t in range(len(mean_slopes)):
        e, s = effects[t], shared[t]
        by_log[e] -= mean_slopes[t] * (w[s] - r.origin[s]) * gradient[e]
        gradient[s] += (1 - by[e]) * mean_slopes[t] * gradient[e]
    for i in range(len(w)):
        gradient[i] *= by[i]
    fine, coarse, offsets = r.offsets
    for t in range(len(offsets)):
        asked[coarse[t]] += offsets[t] * gradient[fine[t]]
    for i in range(len(gain)):
        by_gain = asked[i] * (w[i] - centres[i] + (2 * gain[i] - 1) * shifts[i])
        by_gain += gradient[i] * shifts[i]
        gradient[i] += asked[i] * (gain[i] - 1)
        asked[i] = -gain[i] * by_gain
        by_log[i] -= asked[i]
    if len(gain):
        _add_to_parents(r, r.row_parts, theta, asked, gradient)
    _add_to_parents(r, r.parts, theta, by_log, gradient)
    for i in range(len(w)):
        by_log[i] = log(by[i])
    log_jacobian = total(by_log)
    for k in range(len(r.floors)):
        parent = int(r.floors[k, 0])
        _, slope, bend = on_floor(r.floors[k], w[parent])
        gradient[parent] = gradient[parent] * slope + bend
        log_jacobian += math.log(slope)
    return log_jacobian
