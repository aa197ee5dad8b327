"""The ranges of operations that are not monotone, for arguments in [a, b], [c, d] and [e, f].

Ends are not rounded outwards; the tolerance with which residuals are checked covers rounding.
"""

import math

import numpy as np

from pymc_tall._jit import scalar_jit

_LGAMMA_ARGMIN = 1.4616321449683623  # where lgamma is least
Interval = tuple[float, float]


@scalar_jit
def hull(x: float, y: float) -> Interval:
    """Return the interval between two numbers, or everything if one is undefined."""
    if x <= y:
        return x, y
    return (y, x) if y < x else (-math.inf, math.inf)


@scalar_jit
def times(x: float, y: float) -> float:
    """Return x × y, where 0 × anything is 0."""
    return 0.0 if (x == 0) | (y == 0) else x * y


def difference(a: float, b: float, c: float, d: float) -> Interval:
    return hull(a - d, b - c)


@scalar_jit
def product(a: float, b: float, c: float, d: float) -> Interval:
    ac, ad, bc, bd = times(a, c), times(a, d), times(b, c), times(b, d)
    return min(min(ac, ad), min(bc, bd)), max(max(ac, ad), max(bc, bd))


def ratio(a: float, b: float, c: float, d: float) -> Interval:
    low, high = (-math.inf, math.inf) if (c <= 0) & (d >= 0) else (1 / d, 1 / c)
    return product(a, b, low, high)


@scalar_jit
def size(a: float, b: float) -> Interval:
    return max(max(a, -b), 0.0), max(-a, b)


def square(a: float, b: float) -> Interval:
    low, high = size(a, b)
    return low * low, high * high


def switch(a: float, b: float, c: float, d: float, e: float, f: float) -> Interval:
    """A condition that can go either way takes in both branches."""
    if (a > 0) | (b < 0):
        return c, d
    return (e, f) if a == b else (min(c, e), max(d, f))


def power(a: float, b: float, c: float, d: float) -> Interval:
    if not (a >= 0 or (c == d and b <= 0)):
        return -math.inf, math.inf
    (w, x), (y, z) = hull(a**c, a**d), hull(b**c, b**d)
    return min(w, y), max(x, z)


def less(a: float, b: float, c: float, d: float) -> Interval:
    return 1.0 * (b < c), 1.0 * (a < d)


def less_equal(a: float, b: float, c: float, d: float) -> Interval:
    return 1.0 * (b <= c), 1.0 * (a <= d)


def equal(a: float, b: float, c: float, d: float) -> Interval:
    return 1.0 * (a == b and c == d and a == c), 1.0 * (a <= d and c <= b)


def not_finite(a: float, b: float) -> Interval:
    return 0.0, 0.0 if math.isfinite(b - a) else 1.0


def sine(a: float, b: float) -> Interval:
    """The values at the ends, unless a peak or a trough lies between them."""
    (low, high), first, last = hull(math.sin(a), math.sin(b)), a / (2 * math.pi), b / (2 * math.pi)
    has_trough = np.floor(last - 0.75) >= first - 0.75
    has_peak = np.floor(last - 0.25) >= first - 0.25
    return -1.0 if has_trough else low, 1.0 if has_peak else high


def lgamma(a: float, b: float) -> Interval:
    if a <= 0 and a != b:
        return -math.inf, math.inf
    low, high = hull(math.lgamma(a), math.lgamma(b))
    return math.lgamma(_LGAMMA_ARGMIN) if a < _LGAMMA_ARGMIN < b else low, high
