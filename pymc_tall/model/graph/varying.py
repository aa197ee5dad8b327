"""Shapes that depend on the parameters, as that of ``b[b > 0]`` does.

Everywhere else a shape is a constant, read once at the initial point. So before a graph is read,
each use of a shape that varies becomes an operation that reads its array.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import Unique
from pytensor.tensor.shape import Shape, Shape_i

from pymc_tall import _compat
from pymc_tall.model.graph.traversal import all_inputs, ancestors, is_elementwise

# An op that cannot tell its shape is tried near and far, since any threshold may change it.
_SPREADS = (0, 0.1, 1.0, 3.0)


def told_shape(var: Variable, lengths_of: Callable[[Variable], list]) -> list[Variable] | None:
    """Return the shape of ``var`` from those of its inputs, if its op can tell without running."""
    node = var.owner
    shapes = [tuple(lengths_of(i)) if hasattr(i.type, "shape") else None for i in node.inputs]
    with suppress(Exception):  # ops may lack the method, and refuse in several ways
        told = [pt.as_tensor(n) for n in _compat.infer_shape(node, shapes)[var.index]]
        if set(node.outputs).isdisjoint(ancestors(told, node.inputs, all_inputs)):  # not unique
            return told
    return None


class VaryingShape(Op):
    """As ``Shape``, but it counts as reading the values of its input."""

    __props__ = ()

    def make_node(self, x: Variable) -> Apply:
        """Return the node whose output is the shape of ``x``."""
        return Apply(self, [x], [pt.tensor(dtype="int64", shape=(x.ndim,))])

    def perform(self, node: Apply, inputs: Sequence, outputs: list) -> None:
        """Compute the shape."""
        outputs[0][0] = np.array(np.shape(inputs[0]), np.int64)


class Varying:
    """Knows which shapes of a graph depend on the parameters."""

    def __init__(
        self,
        by_parameter: Callable[[Variable], bool],
        inlined: Callable[[Variable], Variable],
        shape_nearby: Callable[[Variable, float, np.random.Generator], tuple[int, ...]],
    ) -> None:
        """``shape_nearby`` computes a shape at a random point, so many sds from the initial one."""
        self._by_parameter, self._inlined, self._shape_nearby = by_parameter, inlined, shape_nearby
        self._known: dict[Variable, bool] = {}

    def __call__(self, var: Variable) -> bool:
        """Say whether the shape of ``var``, from an ``exposed`` graph, may vary."""
        for v in ancestors([var], self._known, all_inputs):
            self._known[v] = self._varies(v)
        return self._known[var]

    def exposed(self, roots: Sequence[Variable]) -> list[Variable]:
        """Return ``roots``, or copies in which every shape that varies is a ``VaryingShape``."""
        new: dict[Variable, Variable] = {}
        for var in ancestors(roots, inputs=all_inputs):
            if (node := var.owner) is None or var in new:
                continue
            inputs = [new.get(i, i) for i in node.inputs]
            if isinstance(node.op, (Shape, Shape_i)) and self(inputs[0]):
                shape = VaryingShape()(inputs[0])
                new[var] = shape if isinstance(node.op, Shape) else shape[node.op.i]
            elif is_elementwise(node, ps.Second) and any(map(self, inputs)):
                lengths = zip(inputs[0].type.shape, VaryingShape()(inputs[0]))
                ones = pt.alloc(np.True_, *(static or length for static, length in lengths))
                new[var] = pt.switch(ones, inputs[1], inputs[1])
            elif any(i in new for i in node.inputs):
                new.update(zip(node.outputs, node.clone_with_new_inputs(inputs, False).outputs))
        return [new.get(root, root) for root in roots]

    def _varies(self, var: Variable) -> bool:
        node = var.owner
        if node is None or None not in getattr(var.type, "shape", ()):
            return False
        if any(self._known[i] for i in node.inputs):
            return True
        if isinstance(node.op, (Elemwise, DimShuffle)) or not self._by_parameter(var):
            return False
        if isinstance(node.op, OpFromGraph):
            return self(self._inlined(var))
        if isinstance(node.op, (pt.basic.Nonzero, Unique)):
            return True
        if (told := told_shape(var, lambda x: [pt.lscalar() for _ in x.type.shape])) is not None:
            return any(map(self._by_parameter, told))
        types = (getattr(i, "dtype", "") for i in node.inputs if self._by_parameter(i))
        if any("float" not in dtype for dtype in types):
            return True  # a mask, a count or a slice
        rng, shapes = np.random.default_rng(0), set()
        for sd in _SPREADS:
            with suppress(Exception):  # the user's own op, at a point that it may not allow
                shapes.add(self._shape_nearby(var, sd, rng))
        return len(shapes) > 1
