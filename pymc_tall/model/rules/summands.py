"""Find the arrays whose entries a log-density adds up, however the user wrote the sum."""

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import SpecifyShape

from pymc_tall._compat import SET_ITEM
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.traversal import adds_up, ancestors, is_elementwise, is_product

_FEW_GROUPS = 200  # as for a short term, which is read whole


def longest_axis(graph: Graph, var: Variable) -> int:
    """Return the greatest length among the variables of which ``var`` is made."""
    varying = (v for v in ancestors([var]) if graph.by_parameter(v))
    return max((length for v in varying for length in graph.shape(v)), default=0)


def summands(graph: Graph, var: Variable) -> list[Variable]:
    """Return arrays whose entries add up to the sum of ``var``.

    An observed variable is such an array already. A Potential may be ``-0.5 * (r @ r) / s**2 - c``.
    """
    node = var.owner
    if node is None or not graph.by_parameter(var) or graph.varies(var):
        return [var]
    op, inputs = node.op, node.inputs
    if _is_few_subtotals(graph, var):
        return summands(graph, inputs[0]) + summands(graph, inputs[1])
    if graph.size(var) != 1:
        return summands(graph, inputs[0]) if isinstance(op, pt.math.Sum) else [var]

    def scaled(part: Variable, factor: Variable | float) -> list[Variable]:
        factor = factor.sum() if isinstance(factor, Variable) else factor
        return [array * factor for array in summands(graph, part)]

    if isinstance(op, (pt.math.Sum, DimShuffle, SpecifyShape, ViewOp, pt.basic.Alloc)):
        return summands(graph, inputs[0])
    if is_product(var):
        return [inputs[0] * inputs[1].mT]
    if is_elementwise(node, ps.Add):
        return [array for part in inputs for array in summands(graph, part)]
    if is_elementwise(node, (ps.Identity, ps.Cast)) and "float" in var.dtype:
        return summands(graph, inputs[0])
    if is_elementwise(node, ps.Sub):
        return summands(graph, inputs[0]) + scaled(inputs[1], -1)
    if is_elementwise(node, ps.Neg):
        return scaled(inputs[0], -1)
    if is_elementwise(node, ps.TrueDiv):
        return scaled(inputs[0], np.float64(1) / inputs[1])
    if is_elementwise(node, ps.Mul):
        *others, longest = sorted(inputs, key=lambda part: longest_axis(graph, part))
        return scaled(longest, pt.mul(np.float64(1), *others))
    return [var]


def _is_few_subtotals(graph: Graph, var: Variable) -> bool:
    """Say whether ``var`` is ``x[group].inc(y)`` for a few groups, and so adds up to x and y."""
    if not (isinstance(var.owner.op, SET_ITEM) and adds_up(var) and len(var.owner.inputs) == 3):
        return False
    _, y, group = var.owner.inputs
    is_plain = var.ndim == group.ndim == 1 and graph.shape(y) == graph.shape(group)
    return is_plain and group.dtype != "bool" and graph.size(var) < min(_FEW_GROUPS, graph.size(y))
