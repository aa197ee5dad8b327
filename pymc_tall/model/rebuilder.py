"""Copy row-free graphs into the form that PyTensor compiles.

Compiling takes time for each operation, and interpreting for each entry. So small arrays are left to
our interpreter, and PyTensor sees one operation in place of them all.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.type import DenseTensorType, TensorType

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.operations import Op
from pymc_tall.formula.taylor import argument
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.traversal import ancestors, inputs_read
from pymc_tall.model.graph.varying import VaryingShape
from pymc_tall.model.interpreted import interpreted
from pymc_tall.model.opening import MOST_ENTRIES, Opener

_LARGEST_CONSTANT = 1  # larger arrays are arguments, so that other data reuses the compiled code
# Entries of an interpreted operation, on average: 100,000 gradients then take as long as compiling it.
_USUAL_ENTRIES = 24


def _limit(graph: Graph, roots: Sequence[Variable]) -> int:
    """Return the size up to which arrays are interpreted."""
    arrays = (x for x in ancestors(roots) if graph.by_parameter(x) and hasattr(x.type, "shape"))
    sizes, counts = np.unique([1, *map(graph.size, arrays)], return_counts=True)
    is_cheap = (sizes * counts).cumsum() <= _USUAL_ENTRIES * counts.cumsum()
    return int(sizes[is_cheap & (sizes <= MOST_ENTRIES)].max())


class Rebuilder:
    """Copies the graph of some ``roots``, so that its only inputs are θ and a vector of constants."""

    def __init__(self, graph: Graph, starts: Mapping[str, int], roots: Sequence[Variable]) -> None:
        self._graph, self.theta = graph, vector(graph.n_parameters)
        self._opener = Opener(graph, starts, _limit(graph, roots))
        self._lifted: dict[Variable, np.ndarray] = {}
        self._opened: dict[Variable, list[ex.Expr]] = {}
        self._new: dict[Variable, Variable] = {}
        for var in graph.point:
            value = _shaped(self.theta, starts[var.name], graph.shape(var))
            if "float" in var.dtype:
                self._new[var] = value.astype(var.dtype)
            else:
                self._new[var] = disconnected_grad(pt.round(value).astype(var.dtype))

    def __call__(self, root: Variable) -> Variable:
        """Return a copy, in which interpreted variables are inputs until it is ``resolved``."""
        graph = self._graph
        if not graph.by_parameter(root):
            return self._fixed(root)

        def compiled_inputs(var: Variable) -> Sequence[Variable]:
            return inputs_read(var) if graph.by_parameter(var) and not self.entries(var) else ()

        for var in ancestors([root], self._new, compiled_inputs):
            if var in self._new or not graph.by_parameter(var):
                continue
            if entries := self.entries(var):
                new = self._standing_for(entries, graph.shape(var)).astype(var.dtype)
                self._new[var] = new if "float" in var.dtype else disconnected_grad(new)
            else:
                self._copy(var)
        return self._new[root]

    def total(self, parts: Sequence[Variable]) -> Variable:
        """Do that for the sum of all their entries."""
        small = ex.total([entry for part in parts for entry in self.entries(part)])
        large = (self(part).astype("float64").sum() for part in parts if not self.entries(part))
        return pt.add(self._standing_for([small], ()), *large)

    def joined(self, vectors: Sequence[Variable]) -> list[tuple[Variable, int]]:
        """Do that for some vectors, with their lengths. Interpreted neighbours become one."""
        found: list[tuple[Variable, int]] = []
        for is_small, run in groupby(vectors, lambda x: bool(self.entries(x))):
            if is_small:
                entries = [entry for x in run for entry in self.entries(x)]
                found.append((self._standing_for(entries, (len(entries),)), len(entries)))
            else:
                found += [(self(x), self._graph.size(x)) for x in run]
        return found

    def entries(self, var: Variable) -> list[ex.Expr]:
        """Return its entries if they are interpreted, and else none."""
        return self._opener.if_possible(var) if isinstance(var.type, TensorType) else []

    def _standing_for(self, entries: list[ex.Expr], shape: tuple[int, ...]) -> Variable:
        self._opened[var := pt.tensor(dtype="float64", shape=shape)] = entries
        return var

    def resolved(self, outputs: list[Variable], has_pullback: bool = False) -> list[Variable]:
        """Return copies in which one program computes all that is interpreted."""
        if not (used := [var for var in graph_inputs(outputs) if var in self._opened]):
            return outputs
        entries = [entry for var in used for entry in self._opened[var]]
        places = sorted(e.payload for e in ex.walk(entries) if e.op == Op.ARGUMENT) or [0]
        is_run = places[-1] - places[0] < len(places)
        values = self.theta[places[0] : places[-1] + 1] if is_run else self.theta[places]
        results = interpreted(entries, list(map(argument, places)), values, self.lift, has_pullback)
        starts = np.cumsum([0, *(len(self._opened[var]) for var in used)]).tolist()
        slices = {var: _shaped(results, k, var.type.shape) for var, k in zip(used, starts)}
        return graph_replace(outputs, slices)

    def _copy(self, var: Variable) -> None:
        node = var.owner
        inputs = [self(i) for i in inputs_read(var)]
        if len(inputs) < len(node.inputs):  # the other input only lends its shape
            self._new[var] = pt.broadcast_to(inputs[0], self._graph.shape(var))
        elif isinstance(node.op, VaryingShape):
            self._new[var] = inputs[0].shape
        elif hasattr(node.inputs[0].type, "dims"):  # a value variable that sheds its dims' names
            self._new[var] = inputs[0]
        elif isinstance(node.op, CheckParameterValue):
            valid = pt.all([pt.as_tensor(condition) for condition in inputs[1:]])
            self._new[var] = pt.switch(valid, inputs[0], -np.inf)
        else:
            self._new.update(zip(node.outputs, node.op.make_node(*inputs).outputs))

    def lift(self, value: np.ndarray) -> Variable:
        """Return a variable that stands for an array of constants."""
        self._lifted[var := pt.tensor(dtype="float64", shape=value.shape)] = value.ravel()
        return var

    def packed(self, outputs: list[Variable]) -> tuple[np.ndarray, Variable, list[Variable]]:
        """Return all constants end to end, an input for them, and ``outputs`` that read it."""
        arrays = [np.zeros(1), *self._lifted.values()]
        starts = np.cumsum(list(map(len, arrays))).tolist()
        whole = vector(starts[-1])
        slices = {var: _shaped(whole, k, var.type.shape) for var, k in zip(self._lifted, starts)}
        outputs = graph_replace(outputs, slices, strict=False)
        return np.concatenate(arrays, dtype=float), whole, outputs

    def _fixed(self, var: Variable) -> Variable:
        canonical = self._graph.canonical(var)
        if canonical not in self._new:
            value = self._graph.value(var)
            is_real = isinstance(var.type, DenseTensorType) and var.dtype.startswith("float")
            if is_real and value.size > _LARGEST_CONSTANT:
                self._new[canonical] = self.lift(value).astype(var.dtype)
            else:
                self._new[canonical] = var.type.make_constant(value)
        return self._new[canonical]


def vector(length: int) -> Variable:
    """Return an input of a static length. Checks of shapes would take seconds to compile."""
    return pt.tensor(dtype="float64", shape=(int(length),))


def _shaped(whole: Variable, start: int, shape: tuple[int, ...]) -> Variable:
    if not shape:
        return whole[start]
    part = whole[start : start + int(np.prod(shape))]
    return part if len(shape) == 1 else part.reshape(shape)
