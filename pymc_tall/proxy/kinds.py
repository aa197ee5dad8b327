"""The kinds of proxy, and how the residuals of each grow with the radii of ``region.py``.

A row's residual is at most Σ_b c_b M_b. The weights c are the row's, and the factors M are here.
"""

import math
from collections.abc import Callable

import numpy as np

from pymc_tall._jit import dot
from pymc_tall.formula.program import Program, run
from pymc_tall.formula.taylor import Formula

# The cubic leaves a quartic remainder. Up to this radius it is bounded as if it were cubic too, which
# is tight for the radii of 1 to 2 that most draws have.
QUARTIC_RADIUS = 2.0


class Kind:
    """No proxy: a row's residual is the whole change in its log-likelihood."""

    name, expands, has_cubic = "none", False, False
    order = 1  # of the first derivatives that the proxy leaves out

    def expansion(self, formula: Formula) -> Program:
        """Return the program for a row's derivatives at the anchor."""
        return formula.expansion(self.has_cubic)

    def residuals(
        self,
        formula: Formula,
        columns: np.ndarray,
        eta: np.ndarray,
        shift: np.ndarray,
        cubes: Callable | None = None,
    ) -> np.ndarray:
        """Return each row's residual at η + shift."""
        groups = [eta, shift, cubes()] if self.has_cubic and cubes else [eta, shift]
        arguments = np.ascontiguousarray(np.concatenate(groups))
        return run(formula.residual(self.order), columns, arguments)[0]

    def point_factors(self, radii: np.ndarray) -> np.ndarray:
        """Return M at these radii."""
        return radii

    def path_factors(self, start: np.ndarray, end: np.ndarray, step: float) -> np.ndarray:
        """Return M for the change in a residual along a move whose largest radius is ``step``.

        It integrates the derivative of the bound along the way, and so vanishes with the step.
        """
        return np.full(len(start), step)

    def pair_factor(self, a: np.ndarray, b: np.ndarray) -> float:
        """Return M_0 for the two ends of a move together, given their whitened positions u."""
        return math.inf


class _Quadratic(Kind):
    name, expands, order = "quadratic", True, 3

    def _growth(self, radii: np.ndarray | float) -> np.ndarray | float:
        """Return how much faster than the cube of the radius the residuals grow."""
        return 1.0

    def point_factors(self, radii: np.ndarray) -> np.ndarray:
        return radii * radii * radii * self._growth(radii)

    def path_factors(self, start: np.ndarray, end: np.ndarray, step: float) -> np.ndarray:
        growth = self._growth(4 / 3 * np.maximum(start, end))  # the slope of ρ⁴, over that of ρ³
        return step * (start * start + start * end + end * end) * growth

    def pair_factor(self, a: np.ndarray, b: np.ndarray) -> float:
        # No row lines up with both ends, unless those line up with each other: for a unit vector x,
        # |x·a|³ + |x·b|³ is at most max(|a|, |b|) times the largest eigenvalue of a aᵀ + b bᵀ.
        aa, bb = dot(a, a), dot(b, b)
        radius = max(aa, bb) ** 0.5
        eigenvalue = (aa + bb) / 2 + math.hypot((aa - bb) / 2, dot(a, b))
        return radius * eigenvalue * self._growth(radius)


class _WithCubic(_Quadratic):
    name, has_cubic, order = "quadratic, with a cubic for each group", True, 4

    def _growth(self, radii: np.ndarray | float) -> np.ndarray | float:
        return np.maximum(1, radii / QUARTIC_RADIUS)


class _OnCells(Kind):
    name = "interpolation in the data"  # see ``cells.py``; nothing is expanded in φ


NO_PROXY, QUADRATIC, WITH_CUBIC, ON_CELLS = Kind(), _Quadratic(), _WithCubic(), _OnCells()
