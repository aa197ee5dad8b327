"""How far a function of a few numbers is from its interpolant, on a box.

Through p Chebyshev nodes on an interval of half-width w, the error is at most
2 (w / 2)^p max|f^(p)| / p!. A grid of such nodes interpolates one axis after another. So the errors
of the axes add up, each enlarged by at most the Lebesgue constants of the others.
"""

import math
from collections.abc import Sequence

import numpy as np

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.assemble import assemble
from pymc_tall.formula.derivatives import Derivative
from pymc_tall.formula.expressions import Expr
from pymc_tall.formula.operations import STEPS, Op
from pymc_tall.formula.program import run_intervals
from pymc_tall.formula.taylor import argument, with_comparisons

_MOST_NODES = 10  # on an axis. On nine curves, 6 needed up to twice as many in all, 8 a few more


class Interpolation:
    """The axes are the arguments of f. Its columns are the same throughout a box."""

    def __init__(self, f: Expr, n_axes: int, indices: Sequence[Expr] = ()) -> None:
        """The ``indices`` choose the columns, so a box in which one varies has no bound."""
        f, axes = with_comparisons(f), [argument(j) for j in range(n_axes)]
        breaks = [b for expr in ex.walk([f]) if expr.by_parameter for b in _breaks(expr)]
        breaks += indices
        self._breaks_axis = np.array([[x in ex.walk([b]) for b in breaks] for x in axes], bool)
        self._orders, derivatives = np.zeros((n_axes, 1), int), []
        for j, x in enumerate(axes):
            along, derivative = Derivative({x: ex.ONE}), f
            while derivative is not ex.ZERO and self._orders[j] < _MOST_NODES:
                derivative = along(derivative)  # a polynomial ends early, and needs fewer nodes
                self._orders[j] += 1
            derivatives.append(ex.make(Op.ABS, derivative))
        self._factors = np.array([[2 / 4**p / math.factorial(p)] for (p,) in self._orders.tolist()])
        self._program = assemble(derivatives + breaks)

    def nodes(self, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
        """Return the number of nodes on each axis. All arrays are (axes, boxes)."""
        return np.where(highs > lows, self._orders, 1)

    def errors(self, columns: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
        """Return each axis's part of the bound. It is infinite where f may not be smooth."""
        low, high = run_intervals(self._program, columns, lows, highs)
        n = len(lows)
        sizes = np.where(self._breaks_axis @ (low[n:] != high[n:]), np.inf, high[:n])
        lebesgue = 1 + 2 / np.pi * np.log(self.nodes(lows, highs))
        widths = self._factors * (highs - lows) ** self._orders * lebesgue.prod(axis=0) / lebesgue
        errors = np.where(highs > lows, sizes, 0) * widths
        return np.where(np.isnan(errors), np.inf, errors)


def _breaks(expr: Expr) -> list[Expr]:
    """Return what must not vary within a box, if the derivatives of ``expr`` are to hold there."""
    if expr.op in STEPS:
        return [expr]
    if expr.op == Op.ABS:
        return [ex.make(Op.LESS, expr.args[0], ex.ZERO)]
    return list(expr.args[: Op(expr.op).rules.fixed])  # type: ignore[arg-type]
