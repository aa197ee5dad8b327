"""Arithmetic on the data alone, whose rounding may decide a row's group or branch.

Row formulas compute in double precision, and in their own order. That spares a copy of the column,
and is harmless where the result is used as a real number. All else is left to PyTensor: single
precision, whole numbers, and any jump whose input has been rounded.
"""

from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle

from pymc_tall._compat import rewritten
from pymc_tall.model.graph.facts import Graph, steps
from pymc_tall.model.graph.traversal import ancestors, is_elementwise

_CHOOSING = (
    ps.Switch,
    ps.Clip,
    ps.Maximum,
    ps.Minimum,
    ps.Identity,
)  # they return one of their inputs
_ARITHMETIC = ps.Add, ps.Sub, ps.Mul, ps.TrueDiv, ps.Pow
_STEPPING = (
    ps.Floor, ps.Ceil, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero, ps.Sign, ps.Mod,
    ps.IntDiv,
)  # fmt: skip
_WHOLE = 2**53  # double precision holds every whole number below it


def is_jump(var: Variable) -> bool:
    """Say whether ``var`` can jump as a real input changes a little: a comparison, a floor, a cast."""
    if var.owner is None or not any("float" in getattr(i, "dtype", "") for i in var.owner.inputs):
        return False
    return is_elementwise(var.owner, _STEPPING) or getattr(var, "dtype", "f")[0] in "biu"


def formula_may_compute(graph: Graph, var: Variable) -> bool:
    """Say whether a row formula gives PyTensor's value for an elementwise function of data."""
    node = var.owner
    if is_elementwise(node, ps.Switch) and not _is_unrounded(graph, node.inputs[0]):
        return False
    if _keeps_values(var):
        return True
    if var.dtype == "float64" and not is_elementwise(node, _STEPPING):
        return True
    wide = [i for i in node.inputs if i.dtype.endswith("int64") and not _is_small(graph, i)]
    if var.dtype == "bool":
        return len(wide) < 2 and all(_is_unrounded(graph, i) for i in node.inputs)
    # A count plus a number, as in gammaln(y + 1).
    is_shift = var.dtype == "int64" and is_elementwise(node, (ps.Add, ps.Sub))
    return is_shift and sum(not _is_small(graph, i) for i in node.inputs) < 2


def _keeps_values(var: Variable) -> bool:
    node = var.owner
    widens = is_elementwise(node, ps.Cast) and np.can_cast(node.inputs[0].dtype, var.dtype)
    return widens or is_elementwise(node, _CHOOSING) or isinstance(node.op, (DimShuffle, Alloc))


def _is_small(graph: Graph, var: Variable) -> bool:
    return graph.size(var) == 1 and abs(graph.value(var).item()) < _WHOLE


def _is_unrounded(graph: Graph, var: Variable) -> bool:
    """Say whether a formula has ``var`` to the last bit: it is read, or picked from what is read."""
    if var.owner is None or var.dtype == "bool" or graph.size(var) == 1:
        return True
    if _keeps_values(var):
        return all(_is_unrounded(graph, i) for i in var.owner.inputs)
    return not (is_elementwise(var.owner, ps.ScalarOp) and formula_may_compute(graph, var))


def as_compiled(graph: Graph, roots: Sequence[Variable]) -> list[Variable]:
    """Return ``roots``, with the arithmetic before each jump in the data as PyTensor rewrites it.

    It compiles x / 0.1 as 10 x. At x = 0.3, the floor of the first is 2 and that of the second 3.
    """
    jumps = [
        var
        for var in ancestors(roots)
        if is_jump(var) and is_elementwise(var.owner, ps.ScalarOp) and not graph.by_parameter(var)
        if any(is_elementwise(v.owner, _ARITHMETIC) and graph.size(v) > 1 for v in ancestors([var]))
    ]
    inner = set(ancestors([i for var in jumps for i in var.owner.inputs]))
    outer = [var for var in jumps if var not in inner]
    return graph_replace(list(roots), dict(zip(outer, rewritten(outer)))) if outer else list(roots)


def comparisons(graph: Graph, roots: Sequence[Variable]) -> list[Variable]:
    """Return arrays that are constant wherever ``roots`` are continuous in the parameters."""
    found = []
    for var in (v for root in roots for v in steps(graph, root) if graph.by_parameter(v)):
        a, *others = var.owner.inputs
        if is_elementwise(var.owner, ps.Mod):
            found.append(a // others[0])
        elif is_elementwise(var.owner, ps.ArcTan2):
            found.append(a < 0)
        elif is_jump(var):
            found.append(var)
    return list(dict.fromkeys(found))
