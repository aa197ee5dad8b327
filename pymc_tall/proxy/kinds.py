"""The kinds of proxy, and how the residuals of each grow with the radii of ``region.py``.

A row's residual is at most Σ_b c_b M_b. The weights c are the row's, and the factors M are here.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from pymc_tall._jit import dot, inner_jit, jit
from pymc_tall.formula.program import Program, run
from pymc_tall.formula.taylor import Formula

# The cubic leaves a quartic remainder. Up to this radius it is bounded as if it were cubic too, which
# is tight for the radii of 1 to 2 that most draws have.
QUARTIC_RADIUS = 2.0


class Kind(NamedTuple):
    """With no expansion, a row's residual is the whole change in its log-likelihood."""

    name: str
    order: int  # of the first derivatives that the proxy leaves out

    @property
    def expands(self) -> bool:
        """Whether the proxy has a quadratic."""
        return self.order > 2

    @property
    def has_cubic(self) -> bool:
        """Whether it has a cubic too."""
        return self.order > 3

    def expansion(self, formula: Formula) -> Program:
        """Return the program for a row's derivatives at the anchor."""
        return formula.expansion(self.has_cubic)

    def residuals(self, formula: Formula, columns: np.ndarray, etas: Any, cubes: Any = ()) -> Any:
        """Return each row's residual, as (shifts, rows). ``etas`` holds η̂, and then shifts from it."""
        groups = np.concatenate([etas, cubes]) if self.has_cubic else np.asarray(etas)
        arguments = np.ascontiguousarray(groups).reshape(len(groups) * len(etas[0]), -1)
        return run(formula.residual(self.order, len(etas) - 1), columns, arguments)

    def point_factors(self, radii: Any) -> np.ndarray:
        """Return M at these radii."""
        return _at_point(self.order, radii)


NO_PROXY, QUADRATIC = Kind("none", 1), Kind("quadratic", 3)
WITH_CUBIC = Kind("quadratic, with a cubic for each group", 4)
ON_CELLS = Kind("interpolation in the data", 1)  # see ``cells.py``; nothing is expanded in φ


@register_jitable
def _growth(order: int, radius: Any) -> Any:
    """Return how much faster than the cube of the radius the residuals grow."""
    return np.maximum(1.0, radius / QUARTIC_RADIUS) if order > 3 else 1.0


@register_jitable
def _at_point(order: int, radius: Any) -> Any:
    return radius * radius * radius * _growth(order, radius) if order > 2 else radius


@inner_jit
def _along_path(order: int, start: float, end: float, step: float) -> float:
    """Integrate the derivative of the bound along a move whose largest radius is ``step``."""
    growth = _growth(order, 4 / 3 * max(start, end))  # the slope of ρ⁴, over that of ρ³
    return step * (start * start + start * end + end * end) * growth if order > 2 else step


@inner_jit
def _at_pair(order: int, a: np.ndarray, b: np.ndarray) -> float:
    """Return M_0 for two whitened positions together.

    No row lines up with both, unless those line up with each other: for a unit vector x,
    |x·a|³ + |x·b|³ is at most max(|a|, |b|) times the largest eigenvalue of a aᵀ + b bᵀ.
    """
    aa, bb = dot(a, a), dot(b, b)
    radius = math.sqrt(max(aa, bb))
    eigenvalue = (aa + bb) / 2 + math.hypot((aa - bb) / 2, dot(a, b))
    return radius * eigenvalue * _growth(order, radius)


@jit
def move_factors(
    order: int, by_pairs: bool, totals: np.ndarray, watched: np.ndarray, a: Any, b: Any
) -> np.ndarray:
    """Return M for the change between two ``Position``s: from the ends, or along a short move.

    The ``totals`` of the weights say which is tighter. The reverse move gets the same.
    """
    step = 0.0
    for f in range(len(a.u)):
        step += (b.u[f] - a.u[f]) ** 2
    step = math.sqrt(step)
    for k in range(len(watched)):
        step = max(step, abs(b.e[k] - a.e[k]) * watched[k])
    for k in range(len(a.along)):
        step = max(step, abs(b.along[k] - a.along[k]))
    from_ends, along = np.empty(len(totals)), np.empty(len(totals))
    for k in range(len(totals)):
        from_ends[k] = _at_point(order, a.radii[k]) + _at_point(order, b.radii[k])
        along[k] = _along_path(order, a.radii[k], b.radii[k], step)
    if by_pairs and order > 2 and not len(a.along):
        from_ends[0] = min(from_ends[0], _at_pair(order, a.u, b.u))
    return along if dot(totals, along) < dot(totals, from_ends) else from_ends
