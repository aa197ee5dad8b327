"""PyMC's own logp, as a PyTensor function that owes nothing to our reading of the graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import FAST_COMPILE
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import SpecifyShape

from pymc_tall._compat import SOLVE, inner_graph, without_named_dims

_LONG = 1000  # longer constants become arguments, since PyTensor hashes and copies constants
_SAME = 1e-4  # relative: two ways to add up a column differ by less, even in single precision
_SINGLE = ("float16", "float32")  # the types whose rounding is large enough to need an allowance
# The first two run in Python, to spare a compilation. The second has the rewrites against overflow.
_MODES = {
    "plain": FAST_COMPILE.clone(optimizer="merge"),
    "stable": FAST_COMPILE.including("canonicalize", "stabilize", "specialize"),
    "compiled": None,
}


class Reference:
    """The logp of each of a model's variables and Potentials."""

    def __init__(self, model: pm.Model, logps: list[Variable] | None = None) -> None:
        """``logps`` are those of ``named``, as PyMC has built them."""
        self.named, self._inputs = model.basic_RVs + model.potentials, model.value_vars
        self.logps = without_named_dims(logps or model.logp(self.named, sum=False))
        self.variables = [
            var for var in ancestors(self.logps) if isinstance(var.type, pt.TensorType)
        ]
        ops = (var.owner.op for var in self.variables if var.owner and var.ndim > 1)
        # In Python, these loop over the rows, until a rewrite joins them into one call.
        self.has_solves = any(isinstance(getattr(op, "core_op", None), SOLVE) for op in ops)
        self.is_single = any(
            var.dtype in _SINGLE and (var in self._inputs or not all(var.type.broadcastable))
            for var in self.variables
        )

    def function(
        self,
        mode: str,
        rows: Mapping[Variable, Any],
        statistics: Mapping[Variable, tuple],
        double: bool = False,
    ) -> Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]:
        """Return point → logps. ``mode`` is one of ``_MODES``.

        ``rows`` replace data. ``statistics`` gives the values of means and the like, on these rows
        and on all. The second is used only where PyTensor finds the first, so a wrong one shows.
        With ``double``, single precision is widened in all that depends on the parameters.
        """
        constants = (var for var in self.variables if isinstance(var, Constant))
        data = {var: var.data for var in constants if var.data.size > _LONG} | dict(rows)
        arguments = {
            var: var.type.clone(shape=[1 if n == 1 else None for n in var.type.shape])()
            for var in data
        }
        values = [new.type.filter(data[var], allow_downcast=True) for var, new in arguments.items()]
        copier = _Copier(bool(rows), self._inputs if double else [])
        plain = copier.copy(list(statistics), arguments)
        fixed = {
            var: pt.switch(pt.isclose(found, few, _SAME, equal_nan=True), whole, found)
            for (var, (few, whole)), found in zip(statistics.items(), plain)
        }
        outputs, given = copier.copy(self.logps, arguments | fixed), list(arguments.values())
        compiled = partial(pytensor.function, mode=_MODES[mode], on_unused_input="ignore")
        if mode == "plain" and (columns := _from_data_alone(outputs, self._inputs)):
            given, values = given + columns, values + compiled(given, columns)(*values)
        function = compiled([*self._inputs, *given], outputs)
        return lambda point: function(*(point[var.name] for var in self._inputs), *values)


def _from_data_alone(outputs: list[Variable], parameters: Sequence[Variable]) -> list[Variable]:
    """Return the computed matrices that meet the parameters, such as a basis. They are needed once."""
    varying = set(parameters)
    found: dict[Variable, None] = {}
    for node in toposort(outputs):
        if not varying.isdisjoint(node.inputs):
            found |= {x: None for x in node.inputs if x.owner and x not in varying}
            varying.update(node.outputs)
    return [x for x in found if getattr(x, "ndim", 0) > 1 and not any(x.type.broadcastable)]


class _Copier:
    """Applies a graph's own operations to other inputs. What reads ``widened`` is in float64."""

    def __init__(self, resized: bool, widened: Sequence[Variable]) -> None:
        self._resized, self._widened = resized, set(widened)

    def copy(self, outputs: Sequence[Variable], given: Mapping[Variable, Variable]) -> list:
        new = dict(given)
        for node in toposort(outputs, blockers=list(given)):
            inputs = [new.get(var, var) for var in node.inputs]
            copies = self._apply(node, inputs, double := not self._widened.isdisjoint(inputs))
            self._widened.update(copies if double else ())
            for old, copy in zip(node.outputs, copies):
                new.setdefault(old, copy)
                if copy not in inputs:
                    copy.tag.__update__(old.tag)  # rewrites read it, as for a triangular matrix
        return [new.get(var, var) for var in outputs]

    def _apply(self, node: Apply, inputs: list[Variable], double: bool) -> Sequence[Variable]:
        op = node.op
        if isinstance(op, OpFromGraph):  # it would compile its own graph, for the old shapes
            inner_inputs, inner_outputs = inner_graph(op)
            return self.copy(inner_outputs, dict(zip(inner_inputs, inputs)))
        if isinstance(op, CheckParameterValue):  # as when PyMC compiles
            return [pt.switch(pt.all(inputs[1:]), inputs[0], -np.inf)]
        if self._resized and isinstance(op, SpecifyShape):
            ones = [axis for axis, n in enumerate(node.outputs[0].type.shape) if n == 1]
            return [pt.specify_broadcastable(inputs[0], *ones)]
        if self._resized and isinstance(op, pt.basic.Alloc):  # ``shape=`` counts the old rows
            value = pt.atleast_Nd(inputs[0], n=len(inputs) - 1)
            lengths = zip(inputs[1:], value.shape, value.type.broadcastable)
            return [pt.alloc(value, *(asked if one else given for asked, given, one in lengths))]
        if double and getattr(node.outputs[0], "dtype", "") in _SINGLE:
            if isinstance(op, Elemwise) and isinstance(op.scalar_op, ps.Cast):
                return [inputs[0].astype("float64")]
            if isinstance(getattr(op, "core_op", op), (Elemwise, pt.math.Dot)):
                inputs = [var.astype("float64") for var in inputs]
        if isinstance(getattr(op, "scalar_op", None), (ps.Add, ps.Mul)) and len(inputs) > 2:
            return [reduce(op, inputs)]  # NumPy takes no more than 32 operands at once
        try:
            return op.make_node(*inputs).outputs
        except TypeError:  # some operations insist on their precision
            if not double:
                raise
            pairs = zip(inputs, node.inputs)
            narrow = (x.astype(old.dtype) if hasattr(old, "dtype") else x for x, old in pairs)
            return op.make_node(*narrow).outputs
