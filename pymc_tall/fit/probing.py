"""What all probes of a model's structure share. They nudge θ, and see what the compiled base does."""

from typing import Any

import numpy as np

NUDGE = 0.1  # small on the unconstrained scale, yet far above rounding
ROUNDING = 1e-5  # relative, since models may be in single precision
TINY = float(np.finfo(float).tiny) ** 0.5  # keeps a divisor from 0, and can still be squared
FEWEST_EFFECTS = 3  # fewer say nothing of their scale
FEW_ENTRIES = 64  # of a variable, so that each can be probed, scanned or given a spline by itself
FEW_PROBES = 4  # random points or draws. What holds at so many is no coincidence
NOWHERE = np.empty(0, int)  # no places
FEW_ROWS = 200  # enough to show how a formula behaves


def with_entry(theta: np.ndarray, where: Any, value: Any) -> np.ndarray:
    """Return a copy of θ with one entry, or some, set to a value."""
    moved = theta.copy()
    moved[where] = value
    return moved


def bends(a: np.ndarray, middle: np.ndarray, b: np.ndarray) -> bool:
    """Say whether three evenly spaced values leave a straight line by more than rounding."""
    return not (abs(a + b - 2 * middle) <= ROUNDING * (abs(a) + abs(b))).all()


def spaced(draws: np.ndarray, count: int) -> np.ndarray:
    """Return about ``count`` evenly spaced draws, the last among them."""
    return draws[:: -max(len(draws) // count, 1)][::-1]
