"""What an evaluation costs, in the unit of ``_meter.py``, going by its graph or its formula."""

import math
from collections.abc import Sequence

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.scan.op import Scan

from pymc_tall._meter import ENTRIES
from pymc_tall.formula.operations import Op
from pymc_tall.formula.program import Program
from pymc_tall.kernels.density import Polynomial
from pymc_tall.kernels.direct_rows import DirectRows
from pymc_tall.kernels.predictors import Design
from pymc_tall.kernels.transport import Transport
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.traversal import ancestors

# In additions: a logistic regression's row; a slot, which is fetched from memory and used twice; a
# function such as exp; one with no SIMD version; and one that sums a series, or calls SciPy.
_PLAIN_ROW, _SLOT, _FUNCTION, _SLOW_FUNCTION, _SERIES = 55, 3, 8, 25, 300
_WEIGHTS = np.ones(max(Op) + 1)
_WEIGHTS[[Op.POW, Op.LOGADDEXP, *(op for op in Op if op >= Op.EXP)]] = _FUNCTION
_WEIGHTS[[op for op in Op if op.rules.slow]] = _SLOW_FUNCTION
_WEIGHTS[[Op.GAMMAINC, Op.GAMMAINCC, Op.FOREIGN]] = _SERIES
_BASE, _PARAMETER = 200, 2  # a gradient calls the base, and does arithmetic on each parameter
_SCAN_STEP = 20  # for each output; its steps make their own small arrays


def row_cost(gradient: Program, design: Design) -> float:
    """Return what a row adds to a gradient."""
    additions = _WEIGHTS[gradient.code[:, 0]].sum() + _SLOT * (
        len(design.dense) + len(design.indexed)
    )
    return max(float(additions) / _PLAIN_ROW, 1.0)


def base_cost(graph: Graph, roots: Sequence[Variable]) -> float:
    """Return the cost of the base, the coefficients and their gradient."""
    total = 0.0
    for var in ancestors(roots):
        if var.owner and graph.by_parameter(var) and hasattr(var.type, "shape"):
            entries = math.prod(graph.shape(var))
            if isinstance(var.owner.op, Scan):
                total += _SCAN_STEP * graph.shape(var)[0]
            elif hasattr(var.owner.op, "core_op") and var.ndim:  # a product, factorisation or solve
                total += (
                    entries * max(graph.shape(var.owner.inputs[0])[-1:], default=1) / ENTRIES**2
                )
            total += entries / ENTRIES + sum(
                len(x.code) for x in getattr(var.owner.op, "programs", ())
            )
    return _BASE + max(total, _PARAMETER * graph.n_parameters)


def density_cost(
    polynomial: Polynomial, direct: Sequence[DirectRows], transport: Transport
) -> float:
    """Return what all but the base adds to a gradient."""
    arrays = polynomial.curvatures, polynomial.coupling, transport.numbers
    of_rows = sum(len(rows.counts) * row_cost(rows.gradient, rows.design) for rows in direct)
    return of_rows + (2 * sum(x.size for x in arrays) + transport.splines[:, 2].sum()) / ENTRIES
