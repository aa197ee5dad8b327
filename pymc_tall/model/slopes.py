"""The derivatives of the base and the coefficients, as a program that can run on intervals.

PyTensor's compiled versions work on points only. Here each variable becomes an array of scalar
expressions in θ, so the work grows with the square of the number of parameters.
"""

from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.extra_ops import CumOp

from pymc_tall import _compat
from pymc_tall._errors import NotTallError
from pymc_tall.formula import expressions as ex
from pymc_tall.formula.assemble import assemble
from pymc_tall.formula.derivatives import Derivative
from pymc_tall.formula.program import Program
from pymc_tall.formula.taylor import argument
from pymc_tall.model.base import Parameters
from pymc_tall.model.concavity import LINEAR
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.traversal import is_elementwise
from pymc_tall.model.rules.arithmetic import arithmetic_rule, elementwise
from pymc_tall.model.rules.elementwise import native_rule


def slopes_program(
    graph: Graph, parameters: Parameters, parts: Sequence[Variable], pieces: Sequence[Variable]
) -> tuple[Program, np.ndarray]:
    """Return θ → the entries of ∂(φ, base)/∂θ that are not always 0, and their places."""
    opener = _Opener(graph, parameters)
    phi = [entry for piece in pieces for entry in opener(piece).flat] or [ex.ZERO]
    base = ex.total([entry for part in parts for entry in opener(part).flat])
    slopes: dict[tuple[int, int], ex.Expr] = {}
    for j in range(len(parameters.initial)):
        along = Derivative({argument(j): ex.ONE})
        slopes |= {(k, j): s for k, y in enumerate([*phi, base]) if (s := along(y)) is not ex.ZERO}
    return assemble(list(slopes.values())), np.array(list(slopes), np.int64).reshape(-1, 2)


class _Opener:
    """Turns row-free variables into arrays of expressions."""

    def __init__(self, graph: Graph, parameters: Parameters) -> None:
        self._graph = graph
        theta = np.array([argument(j) for j in range(len(parameters.initial))], object)
        blocks = ((var, *parameters.blocks[var.name]) for var in graph.point)
        self._known = {var: theta[where].reshape(shape) for var, where, shape, _ in blocks}

    def __call__(self, var: Variable) -> np.ndarray:
        if var not in self._known:
            fixed = not self._graph.by_parameter(var)
            entries = elementwise(ex.constant, self._graph.value(var)) if fixed else self._open(var)
            self._known[var] = np.broadcast_to(entries, self._graph.shape(var))
        return self._known[var]

    def _open(self, var: Variable) -> np.ndarray:
        node, x = var.owner, var.owner.inputs[0]
        op = getattr(node.op, "core_op", node.op)
        # A failed check makes the density 0, which the sampler sees for itself.
        if isinstance(op, CheckAndRaise) or hasattr(x.type, "dims"):
            return self(x)
        solves = isinstance(op, _compat.SOLVE) and not self._graph.by_parameter(x)
        if solves or isinstance(op, LINEAR) or (isinstance(op, CumOp) and op.mode == "add"):
            return self._linear(var)
        is_scalar = isinstance(op, (Elemwise, CAReduce)) and not is_elementwise(node, ps.Second)
        if is_scalar and native_rule(op.scalar_op, x.dtype, var.dtype) is None:
            raise NotTallError(f"there is no interval rule for {op.scalar_op}")
        if compute := arithmetic_rule(var):
            return compute(self._graph, var, lambda x, _: self(x))
        raise NotTallError(f"there is no interval rule for {node.op}")

    def _linear(self, var: Variable) -> np.ndarray:
        """Find the matrix of a linear operation, by giving it one entry at a time."""
        graph = self._graph
        inputs = [i for i in dict.fromkeys(var.owner.inputs) if graph.by_parameter(i)]
        if any("float" not in i.dtype for i in inputs):
            raise NotTallError(f"{var.owner.op} has an index that depends on the parameters")
        zeros = graph.point | {i: np.zeros(graph.shape(i), i.dtype) for i in inputs}
        offset = np.array(graph.value(var, zeros))
        result = elementwise(ex.constant, offset)
        for i in inputs:
            for place, entry in np.ndenumerate(self(i)):
                unit = zeros[i].copy()
                unit[place] = 1
                column = np.ravel(graph.value(var, zeros | {i: unit}) - offset)
                for k in np.flatnonzero(column):
                    result.flat[k] += entry * float(column[k])
        return result
