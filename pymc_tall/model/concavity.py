"""Prove from the graph that the base is concave, and that the coefficients are affine in θ."""

from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp, Repeat
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape

from pymc_tall import _compat
from pymc_tall.formula import expressions as ex
from pymc_tall.formula.convexity import AFFINE, Shape, either, shape_of
from pymc_tall.formula.operations import Op
from pymc_tall.formula.taylor import argument
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.traversal import ancestors, inputs_read, is_elementwise, is_product
from pymc_tall.model.rules.elementwise import native_rule

# They only copy entries, or add them up.
LINEAR = (
    *_compat.GET_ITEM, *_compat.SET_ITEM, pt.basic.Join, pt.basic.MakeVector, pt.basic.Alloc,
    pt.basic.ExtractDiag, Reshape, JoinDims, SplitDims, Repeat,
)  # fmt: skip
_COPIES = *LINEAR, DimShuffle, ViewOp, SpecifyShape, CheckAndRaise


def is_concave(graph: Graph, parts: Sequence[Variable], pieces: Sequence[Variable]) -> bool:
    """Say whether that is proved for the ``parts`` of the base and the ``pieces`` of φ."""
    shapes = _Shapes(graph)
    return all(shapes(x).is_affine for x in pieces) and all(shapes(x).concave for x in parts)


class _Shapes:
    """One ``Shape`` stands for all the entries of a variable."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known = {var: AFFINE if "float" in var.dtype else Shape() for var in graph.point}

    def __call__(self, root: Variable) -> Shape:
        if not self._graph.by_parameter(root):
            return AFFINE
        for var in filter(self._graph.by_parameter, ancestors([root], self._known)):
            self._known[var] = self._composed(var)
        return self._known[root]

    def _composed(self, var: Variable) -> Shape:
        node, by_parameter = var.owner, self._graph.by_parameter
        op, moving = getattr(node.op, "core_op", node.op), [*filter(by_parameter, inputs_read(var))]
        if isinstance(op, OpFromGraph) and op is node.op:
            return self(self._graph.inlined(var))
        if isinstance(op, Elemwise) and not is_elementwise(node, ps.Second):
            return self._elementwise(var)
        if any("float" not in getattr(x, "dtype", "") for x in moving):  # an index, or a check
            return Shape()
        shape = either(*map(self, moving))
        is_sum = isinstance(op, CAReduce) and isinstance(op.scalar_op, ps.Add)
        is_copy = isinstance(op, (*_COPIES, Elemwise)) or hasattr(node.inputs[0].type, "dims")
        if is_sum or is_copy or (isinstance(op, CumOp) and op.mode == "add"):
            return Shape(shape.convex, shape.concave)
        is_solve = isinstance(op, _compat.SOLVE) and not by_parameter(node.inputs[0])
        is_linear = len(moving) == 1 and (is_solve or is_product(var))
        return AFFINE if is_linear and shape.is_affine else Shape()

    def _elementwise(self, var: Variable) -> Shape:
        graph, node, leaves, args = self._graph, var.owner, {}, []
        if not (rule := native_rule(node.op.scalar_op, node.inputs[0].dtype, var.dtype)):
            return Shape()
        for k, x in enumerate(node.inputs):
            if graph.by_parameter(x):
                args.append(argument(k))
                leaves[args[-1]] = self(x)
            elif graph.size(x) == 1:
                args.append(ex.constant(graph.value(x).item()))
            else:
                args.append(ex.make(Op.COLUMN, payload=k))
                leaves[args[-1]] = Shape.of_data(np.asarray(graph.value(x), float))
        return shape_of(rule(*args), leaves)
