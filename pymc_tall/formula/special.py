"""Special functions that numba lacks. SciPy's would keep the kernels out of numba's cache."""

import math

from pymc_tall._jit import inner_jit

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B_2 to B_14


def log1mexp(x: float) -> float:
    """Return log(1 − exp(x)), by the form that is accurate on each side of −log 2."""
    return math.log1p(-math.exp(x)) if x < -0.7 else math.log(-math.expm1(x))


def erfcx(x: float) -> float:
    """Return exp(x²) erfc(x)."""
    if x < 25:  # beyond it, erfc underflows
        return math.exp(x * x) * math.erfc(x)
    total = term = 1.0
    for k in range(1, 7):  # the asymptotic series
        term *= (0.5 - k) / (x * x)
        total += term
    return total / (x * math.sqrt(math.pi))


def polygamma(k: float, x: float) -> float:
    """Return derivative number k + 1 of lgamma, for x > 0."""
    if not x > 0:
        return math.nan
    order, factorial = int(k), math.gamma(k + 1)
    total = 0.0
    while x < 12:  # the recurrence moves x to where the asymptotic series is accurate
        total += factorial / x ** (order + 1)
        x += 1
    term = factorial / x**order
    total += (term / order if order else -math.log(x)) + term / (2 * x)
    term *= (order + 1) / (2 * x * x)
    for j in range(len(_BERNOULLI)):
        total += _BERNOULLI[j] * term
        term *= (2 * j + order + 2) * (2 * j + order + 3) / ((2 * j + 3) * (2 * j + 4) * x * x)
    return total if order % 2 else -total


@inner_jit
def _incomplete_gamma(a: float, x: float) -> tuple[float, float]:
    """Return P(a, x) and Q(a, x): the smaller by its series or its continued fraction."""
    if not (0 < a < math.inf and 0 < x < math.inf):
        lower = 0.0 if x == 0 and a > 0 else 1.0 if x > a >= 0 else math.nan
        return lower, 1 - lower
    front = math.exp(a * math.log(x) - x - math.lgamma(a))
    if x < a + 1:
        total = term = 1 / a
        while term > 1e-17 * total:  # until it no longer changes the sum
            a += 1
            term *= x / a
            total += term
        return front * total, 1 - front * total
    tail = 0.0
    for k in range(int(100 + 4 * math.sqrt(a)), 0, -1):  # enough for 15 digits at x = a + 1
        tail = k * (a - k) / (x - a + 2 * k + 1 + tail)
    upper = front / (x - a + 1 + tail)
    return 1 - upper, upper


def gammainc(a: float, x: float) -> float:
    """Return the regularised lower incomplete gamma function."""
    return _incomplete_gamma(a, x)[0]


def gammaincc(a: float, x: float) -> float:
    """Return the upper one."""
    return _incomplete_gamma(a, x)[1]
