"""Coordinates in which the random effects are near a standard normal, whatever the hyperparameters.

Given the hyperparameters ψ, the effects u are about Gaussian, with a sparse precision Q(ψ) = RᵀR. In
the model's own coordinates that makes a funnel or a thin ridge, which no mass matrix straightens.
So chains move (ψ, w), where

    u = origin + R(ψ)⁻¹ (w + b(ψ)),    R⁻¹ = diag(s) L⁻ᵀ diag(d)

(Osmundsen, Kleppe & Liesenfeld 2021). Here s scales Q to a unit diagonal, L diag(d)⁻² Lᵀ is the
factorisation of the result, and b puts w = 0 at the conditional mean. Set-up computes L, log d,
log s and b at some values of each hyperparameter, and here they are sums of one cubic spline for
each. So a gradient needs no factorisation. Any such change of coordinates gives the same posterior.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pymc_tall._jit import assign, bare_jit, in_lanes, inner_jit, jit, total
from pymc_tall.formula.vector import exp, logaddexp
from pymc_tall.kernels.cholesky import Pattern, minus_products, solve_lower, solve_upper
from pymc_tall.kernels.local_scales import LocalScales

_NONE, _NO_PLACES = np.empty(0), np.empty(0, np.uint32)


class Differences(NamedTuple):
    """Steps θ[target] = a θ[target] + b θ[source], which turn cumulative sums into increments."""

    targets: np.ndarray = _NO_PLACES
    sources: np.ndarray = _NO_PLACES
    a: np.ndarray = _NONE
    b: np.ndarray = _NONE


@jit
def differenced(steps: Differences, x: np.ndarray) -> np.ndarray:
    """Take the steps in place, and return x."""
    targets, sources, a, b = steps
    for k in range(len(a)):
        x[targets[k]] = a[k] * x[targets[k]] + b[k] * x[sources[k]]
    return x


@jit
def summed(steps: Differences, x: np.ndarray, is_gradient: bool) -> np.ndarray:
    """Undo ``differenced`` in place; or else take a gradient back through it."""
    targets, sources, a, b = steps
    for k in range(len(a) - 1, -1, -1):
        if is_gradient:
            x[sources[k]] += b[k] * x[targets[k]]
            x[targets[k]] *= a[k]
        else:
            x[targets[k]] = (x[targets[k]] - b[k] * x[sources[k]]) / a[k]
    return x


class Floor(NamedTuple):
    """A hyperparameter is origin + log(τ) / power, where τ is 1 at the origin, and a softplus of w.

    The posterior of a weakly known scale is nearly Gaussian in τ, but has a long left tail in log τ.
    """

    place: int
    origin: float
    power: float
    corner: float  # below this τ, w is like log τ; above it, like τ


class Pushed(NamedTuple):
    """What the last ``push_forward`` has computed."""

    w: np.ndarray
    theta: np.ndarray
    numbers: np.ndarray  # L, the log shrinkages, d, s and b, end to end
    arguments: np.ndarray  # of the splines
    solved: np.ndarray  # L⁻ᵀ diag(d) (w + b)
    log_jacobian: np.ndarray
    excesses: np.ndarray  # of each constrained mean, once it is shrunk


class Transport(NamedTuple):
    """The map from a chain's coordinates w to the model's θ."""

    order: np.ndarray = _NO_PLACES  # the effects' places in θ, in the order of L's columns
    columns: Pattern = Pattern(_NO_PLACES, _NO_PLACES)
    origin: np.ndarray = _NONE
    numbers: np.ndarray = _NONE  # L, log shrinkages, log d, log s and b, where all splines are 0
    # For each hyperparameter: its place, and its counts of knots, changed numbers and their spans.
    splines: np.ndarray = np.empty((0, 4), np.int64)
    knots: np.ndarray = _NONE  # of all splines, end to end; and so are the next two
    spans: np.ndarray = np.empty((0, 2), np.int64)  # starts and stops in ``numbers``
    tables: np.ndarray = np.empty(0, np.float32)  # (knots, value or slope, changed numbers)
    hypers: np.ndarray = _NO_PLACES
    mixes: np.ndarray = np.empty((0, 0))  # spline k is a function of mixes[k] · θ[hypers]
    floors: np.ndarray = np.empty((0, 4))
    # A soft constraint on the mean of θ[start:stop] is (start, stop, that mean). R lacks it, so
    # the mean is then shrunk towards that value.
    means: np.ndarray = np.empty((0, 3))
    differences: Differences = Differences()
    log_volume: float = 0.0  # of those
    local: LocalScales = LocalScales()  # a further map, which needs the base: see ``Base.to_model``

    def workspace(self, d: int) -> Pushed:
        """Return room for ``push_forward``."""
        sizes = d, d, len(self.numbers), len(self.splines), len(self.order), 1, len(self.means)
        return Pushed(*(np.full(size * bool(len(self.order)), np.nan) for size in sizes))

    def to_model(self, w: np.ndarray) -> np.ndarray:
        """Return θ."""
        return push_forward(self, w, self.workspace(len(w))) if len(self.order) else w

    def from_model(self, theta: np.ndarray) -> np.ndarray:
        """Return w."""
        if not (n := len(self.order)):
            return theta
        w, pushed = summed(self.differences, theta.copy(), False), self.workspace(len(theta))
        for place, origin, power, corner in self.floors:
            zero, slope = _floor_constants.py_func(power, corner)
            over = np.exp(power * (theta[int(place)] - origin)) / corner
            w[int(place)] = origin + (over + np.log(-np.expm1(-over)) - zero) / slope
        push_forward(self, w, pushed)
        d, s, b = pushed.numbers[-3 * n :].reshape(3, n)
        entries, shrinkages = np.split(pushed.numbers[: -3 * n], [len(self.columns.others)])
        for (start, stop, mean), shrinkage in zip(self.means, shrinkages):
            part = w[int(start) : int(stop)]
            part += (part.mean() - mean) * np.expm1(-shrinkage)
        upper = sparse.csr_array((entries, *self.columns[::-1]), (n, n))
        solved = (w[self.order] - self.origin) / s
        w[self.order] = (solved + upper @ solved) / d - b
        return w


UNCHANGED = Transport()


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


@bare_jit
def _hermite(knots: np.ndarray, x: float, is_slope: bool) -> tuple[int, tuple]:
    """Return the knot before x, and the weights of the value and the slope there and at the next.

    They give Hermite's cubic, or else its slope. Beyond the last knots, it goes straight on.
    """
    j = 0
    while j < len(knots) - 2 and x > knots[j + 1]:
        j += 1
    h = knots[j + 1] - knots[j]
    t = min(max((x - knots[j]) / h, 0.0), 1.0)
    rise, left, right = 6 * t * (1 - t) / h, (1 - t) * (1 - 3 * t), t * (3 * t - 2)
    if is_slope:
        return j, (-rise, left, rise, right)
    share, beyond = t * t * (3 - 2 * t), x - knots[j] - h * t
    left, right = h * t * (1 - t) ** 2 + beyond * left, h * t * t * (t - 1) + beyond * right
    return j, (1 - share, left, share, right)


@in_lanes
def _spline(t: Transport, k: int, x: float, vector: np.ndarray, is_slope: bool) -> float:
    """Add spline k at x to ``vector``; or else return its slope's product with that."""
    splines, first_knot, first_span, start, product = t.splines, 0, 0, 0, 0.0
    for i in range(k):
        first_knot, first_span = first_knot + splines[i, 1], first_span + splines[i, 3]
        start += 2 * splines[i, 1] * splines[i, 2]
    j, (a, b, c, d) = _hermite(t.knots[first_knot:][: splines[k, 1]], x, is_slope)
    count = splines[k, 2]
    start += 2 * j * count
    for span in range(first_span, first_span + splines[k, 3]):
        part = vector[t.spans[span, 0] : t.spans[span, 1]]
        y0, m0 = t.tables[start:], t.tables[start + count :]
        y1, m1 = t.tables[start + 2 * count :], t.tables[start + 3 * count :]
        if is_slope:
            for i in range(len(part)):
                product += part[i] * (a * y0[i] + b * m0[i] + c * y1[i] + d * m1[i])
        else:
            for i in range(len(part)):
                part[i] += a * y0[i] + b * m0[i] + c * y1[i] + d * m1[i]
        start += len(part)
    return product


@inner_jit
def _shrink(part: np.ndarray, mean: float, log_shrinkage: float) -> float:
    """Shrink the mean of ``part`` towards ``mean``, and return how far above it is then."""
    excess, shrinkage = total(part) / len(part) - mean, math.exp(log_shrinkage)
    for i in range(len(part)):
        part[i] -= (1 - shrinkage) * excess
    return shrinkage * excess


@jit
def push_forward(t: Transport, w: np.ndarray, pushed: Pushed) -> np.ndarray:
    """Fill in ``pushed``, unless it is at this w already, and return its θ."""
    last, theta, numbers, arguments, solved, log_jacobian, excesses = pushed
    same, order, origin = 0, t.order, t.origin
    while same < len(w) and w[same] == last[same]:
        same += 1
    if same == len(w):
        return theta
    assign(last, w)
    assign(theta, w)
    assign(numbers, t.numbers)
    log_jacobian[0], n = t.log_volume, len(order)
    for k in range(len(t.floors)):
        place = int(t.floors[k, 0])
        theta[place], slope, _ = on_floor(t.floors[k], w[place])
        log_jacobian[0] += math.log(slope)
    for k in range(len(t.splines)):
        arguments[k] = 0.0
        for j in range(len(t.hypers)):
            arguments[k] += t.mixes[k, j] * theta[t.hypers[j]]
        _spline(t, k, arguments[k], numbers, np.bool_(False))
    scales, b = numbers[-3 * n : -n], numbers[-n:]
    log_jacobian[0] += total(scales)
    for i in range(2 * n):
        scales[i] = exp(scales[i])
    for i in range(n):
        solved[i] = scales[i] * (w[order[i]] + b[i])
    solve_upper(t.columns, numbers, solved)
    s = scales[n:]
    for i in range(n):
        theta[order[i]] = origin[i] + s[i] * solved[i]
    for k in range(len(t.means)):
        part, place = theta[int(t.means[k, 0]) : int(t.means[k, 1])], len(t.columns.others) + k
        excesses[k] = _shrink(part, t.means[k, 2], numbers[place])
        log_jacobian[0] += numbers[place]
    return differenced(t.differences, theta)


@inner_jit
def pull_back(t: Transport, pushed: Pushed, gradient: np.ndarray) -> float:
    """Turn a gradient in θ into one in w, of the density of w. Return the log Jacobian."""
    w, _, numbers, arguments, solved, log_jacobian, excesses = pushed
    n, order, below = len(t.order), t.order, t.columns.others
    d, s, b = numbers[-3 * n :], numbers[-2 * n :], numbers[-n:]
    by_numbers, by_solved = np.empty(len(numbers)), np.empty(n)  # gradients in those
    by_d, by_s, by_b = by_numbers[-3 * n :], by_numbers[-2 * n :], by_numbers[-n:]
    summed(t.differences, gradient, np.bool_(True))
    for k in range(len(t.means)):
        part, place = gradient[int(t.means[k, 0]) : int(t.means[k, 1])], len(below) + k
        by_numbers[place] = total(part) * excesses[k] + 1
        _shrink(part, 0.0, numbers[place])
    for i in range(n):
        by_solved[i] = gradient[order[i]] * s[i]
        by_s[i] = by_solved[i] * solved[i] + 1
    solve_lower(t.columns, numbers, by_solved)
    minus_products(t.columns, solved, by_solved, by_numbers)
    for i in range(n):
        gradient[order[i]] = by_b[i] = by_solved[i] * d[i]
        by_d[i] = by_b[i] * (w[order[i]] + b[i]) + 1
    for k in range(len(t.splines)):
        by_x = _spline(t, k, arguments[k], by_numbers, np.bool_(True))
        for j in range(len(t.hypers)):
            gradient[t.hypers[j]] += t.mixes[k, j] * by_x
    for k in range(len(t.floors)):
        place = int(t.floors[k, 0])
        _, slope, bend = on_floor(t.floors[k], w[place])
        gradient[place] = gradient[place] * slope + bend
    return log_jacobian[0]
