"""Follow a straight path to its next event, by Poisson thinning (Lewis & Shedler 1979).

Events are proposed at the rate of a bound. Each is kept with the chance true rate / bound, where
the true rate reads one row. The clocks have no memory, so a path may pause anywhere.
"""

import math
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np
from numba.typed import List

from pymc_tall._jit import add_scaled, dot, inner_jit
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.dynamics.rate_bounds import Envelope, rate_bounds
from pymc_tall.kernels.dynamics.stochastic_gradient import estimate

# A long horizon makes bounds loose, and a short one needs many. It does not change the process.
LONGEST_HORIZON, _SHORT_HORIZON, _SHORTEST_HORIZON = 1.0, 0.01, 1e-9
_ROUNDING = 1e-4  # by this much, times 1 + the bound, a rate may pass it; models may be float32

BATCH, LAST_BATCH, EVENTS, STRETCHES, CLOCK = range(5)  # the entries of ``Path.counts``


class Stop(IntEnum):
    """Why a path came to a halt."""

    TIME_UP = auto()
    EVENT = auto()
    NO_ROWS = auto()  # the buffer is used up
    EDGE = auto()  # of the trust region
    IMPOSSIBLE = auto()  # no finite density, or no finite bound
    VIOLATION = auto()


class Path(NamedTuple):
    """The state of a chain. Kernels change it in place."""

    theta: np.ndarray
    velocity: np.ndarray  # in whitened coordinates
    gradient: np.ndarray  # ĝ at the last event, which rang the clock ``counts[CLOCK]``
    horizon: np.ndarray  # one number
    counts: np.ndarray


@inner_jit
def _ringing(a: np.ndarray, b: np.ndarray, t: float, point: float) -> int:
    """Pick a clock in proportion to a + b t, given a uniform ``point`` below their sum."""
    for j in range(len(a)):
        point -= a[j] + b[j] * t
        if point < 0:
            return j
    return len(a) - 1


@inner_jit
def next_event(
    density: Density,
    envelope: Envelope,
    buffer: List,
    path: Path,
    directions: np.ndarray,
    duration: float,
    rng: np.random.Generator,
) -> tuple[Stop, float]:
    """Move along the sum of ``directions``. Return why it stopped, and the duration that is left."""
    theta, counts, velocity = path.theta, path.counts, np.zeros(len(path.theta))
    for j in range(len(directions)):
        add_scaled(velocity, 1.0, directions[j])
    while duration > 0:
        horizon = min(path.horizon[0], duration)
        a, b, inside = rate_bounds(density, envelope, theta, directions, horizon)
        counts[STRETCHES] += 1
        rate, growth = a.sum(), b.sum()
        finite = math.isfinite(rate + growth)
        if not (finite and inside):
            if horizon < (_SHORT_HORIZON if finite else _SHORTEST_HORIZON):
                return (Stop.EDGE if finite else Stop.IMPOSSIBLE), duration
            path.horizon[0] = horizon / 2
            continue

        t, path.horizon[0] = 0.0, min(1.5 * path.horizon[0], LONGEST_HORIZON)  # try for more
        while counts[BATCH] < counts[LAST_BATCH]:
            # Solve ∫ (rate + growth × s) ds = an exponential variable, from s = t.
            now, mass = rate + growth * t, rng.standard_exponential()
            wait = min(2 * mass / (now + math.sqrt(now * now + 2 * growth * mass)), horizon - t)
            add_scaled(theta, wait, velocity)
            if wait == horizon - t:
                break
            t += wait
            j = _ringing(a, b, t, rng.random() * (rate + growth * t))
            if not estimate(density, buffer, counts[BATCH], theta, path.gradient):
                return Stop.IMPOSSIBLE, duration - t
            counts[BATCH] += 1
            true_rate, bound = -dot(directions[j], path.gradient), a[j] + b[j] * t
            if true_rate > bound + _ROUNDING * (1 + bound):
                return Stop.VIOLATION, duration - t
            if rng.random() * bound < true_rate:
                counts[EVENTS], counts[CLOCK] = counts[EVENTS] + 1, j
                return Stop.EVENT, duration - t
            if path.horizon[0] > _SHORT_HORIZON:
                path.horizon[0] *= 0.85  # a wasted proposal is a sign of loose bounds
        else:
            return Stop.NO_ROWS, duration - t
        duration -= horizon
    return Stop.TIME_UP, 0.0
