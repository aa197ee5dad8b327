"""Special functions that numba lacks. SciPy's would keep the kernels out of numba's cache."""

import math

from pymc_tall._jit import inner_jit

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)


@inner_jit
def erfcx(x: float) -> float:
    """Return exp(x²) erfc(x)."""
    if x < 25:
        return math.exp(x * x) * math.erfc(x)
    total = term = 1.0
    for k in range(1, 7):  # the asymptotic series
        term *= (0.5 - k) / (x * x)
        total += term
    return total / (x * math.sqrt(math.pi))


@inner_jit
def polygamma(order: int, x: float) -> float:
    """Return derivative number ``order + 1`` of lgamma, for x > 0."""
    if not x > 0:
        return math.nan
    factorial = math.gamma(order + 1.0)
    total = 0.0
    while x < 12:  # the recurrence moves x to where the asymptotic series is accurate
        total += factorial / x ** (order + 1)
        x += 1
    term = factorial / x**order
    total += (term / order if order else -math.log(x)) + term / (2 * x)
    term *= (order + 1) / (2 * x * x)
    for k in range(len(_BERNOULLI)):
        total += _BERNOULLI[k] * term
        term *= (2 * k + order + 2) * (2 * k + order + 3) / ((2 * k + 3) * (2 * k + 4) * x * x)
    return total if order % 2 else -total
