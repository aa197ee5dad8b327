"""L-BFGS with backtracking. SciPy's gives up at a density of zero, which models often have."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from pymc_tall._meter import CALL, STEP, spend
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.propose.proposal import State

_MEMORY, _ARMIJO = 20, 1e-4  # the usual values (Nocedal & Wright)
CLIMB_STEPS = 60  # after which the coordinates' scales have changed, and should be guessed again
# Shares of a step, for going as far as is safe. A step of which a millionth is unsafe leads nowhere.
SHORTENINGS = 0.5 ** np.arange(20)
# From a small guess, each of some rounds may widen a scale 10 times or narrow it 1,000 times.
_FIRST_SCALE, _GUESSES, _CHANGES = 0.01, 5, (0.1, 1000)
_RETREAT = 0.01  # of all scales, after a probe has left the support

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]


def restricted(objective: Objective, x: np.ndarray, places: np.ndarray) -> Objective:
    """Return the objective as a function of x[places]."""

    def part(values: np.ndarray) -> tuple[float, np.ndarray]:
        whole = x.copy()
        whole[places] = values
        value, gradient = objective(whole)
        return value, gradient[places]

    return part


def step_cost(d: int) -> float:
    """Return the work of one step beside its objective. The recursion passes over each kept pair."""
    return STEP + _MEMORY * (CALL + d) / 2


def maximise(
    objective: Objective, x: np.ndarray, scale: np.ndarray, most_steps: int, tolerance: float = 1e-5
) -> tuple[np.ndarray, float, bool]:
    """Climb from ``x``, and return the last point, its value and whether that is a maximum.

    ``scale`` is a guess at each coordinate's standard deviation; a coordinate with 0 stays put.
    """
    value, gradient = objective(x)
    if not np.isfinite(gradient).all():
        return x, value, False
    history: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_MEMORY)
    free = slice(None) if scale.all() else np.flatnonzero(scale)
    scale, small_gains = scale[free], 0
    for _ in range(most_steps):
        spend(step_cost(len(x)))
        direction = _direction(scaled := scale * gradient[free], history)
        slope = direction @ scaled
        if not 0 < slope < np.inf:
            return x, value, bool(slope == 0)
        length = 1.0
        while True:
            trial = x.copy()
            trial[free] += length * scale * direction
            new_value, new_gradient = objective(trial)
            if new_value >= value + _ARMIJO * length * slope and np.isfinite(new_gradient).all():
                break
            length /= 3
            if length * slope < tolerance**2:
                return x, value, True
        step, change = length * direction, scaled - scale * new_gradient[free]
        if step @ change > 1e-12 * length * slope:
            history.append((step, change, 1 / (step @ change)))
        elif length == 1:  # no curvature here: lengthen the next step, or a plateau takes for ever
            history.clear()
            history.append((step, step * (slope / (3 * step @ step)), 3 / slope))
        small_gains = small_gains + 1 if new_value - value < tolerance else 0
        x, value, gradient = trial, new_value, new_gradient
        if small_gains == 3:
            return x, value, True
    return x, value, False


def _direction(gradient: np.ndarray, history: deque) -> np.ndarray:
    """The two-loop recursion (Nocedal & Wright, Algorithm 7.4)."""
    if not history:
        return gradient / max(1.0, float(np.abs(gradient).max(initial=0)))
    q, alphas = gradient.copy(), []
    for step, change, rho in reversed(history):
        alphas.append(rho * (step @ q))
        q -= alphas[-1] * change
    _, change, rho = history[-1]
    q /= rho * (change @ change)
    for (step, change, rho), alpha in zip(history, reversed(alphas)):
        q += (alpha - rho * (change @ q)) * step
    return q


def guess_scale(objective: Objective, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return for each coordinate a distance over which the objective bends by about 1."""
    scale, gradient = np.full(len(x), _FIRST_SCALE), objective(x)[1]
    for _ in range(_GUESSES):
        probes = [objective(x + scale * rng.choice([-1.0, 1.0], len(x))) for _ in range(2)]
        bend = np.sqrt(np.mean([(scale * (g - gradient)) ** 2 for _, g in probes], axis=0))
        if not (all(np.isfinite(value) for value, _ in probes) and np.isfinite(bend).all()):
            scale = scale * _RETREAT
            continue
        scale = scale / np.sqrt(bend).clip(*_CHANGES)
    return scale


def climb(
    objective: Objective,
    x: np.ndarray,
    places: np.ndarray,
    rng: np.random.Generator,
    steps: int = CLIMB_STEPS,
    tolerance: float = 1e-5,
) -> tuple[np.ndarray, float, bool]:
    """Do ``maximise`` in x[places], on scales that are guessed at the start."""
    part, end = restricted(objective, x, places), x.copy()
    scale = guess_scale(part, x[places], rng)
    end[places], value, is_maximum = maximise(part, x[places], scale, steps, tolerance)
    return end, value, is_maximum


def objective_of(density: Density) -> Objective:
    """Return ``density`` as a function of θ."""
    return lambda theta: State.at(density, theta)[1:]


def scales_at(
    density: Density, theta: np.ndarray, held: Any, rng: np.random.Generator
) -> np.ndarray:
    """Guess each parameter's sd. Those at the places ``held`` get 0."""
    places, scale = np.delete(np.arange(len(theta)), held), np.zeros(len(theta))
    scale[places] = guess_scale(
        restricted(objective_of(density), theta, places), theta[places], rng
    )
    return scale
