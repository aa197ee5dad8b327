"""Read an array of log-densities as a formula in which latent values are unknowns."""

from collections.abc import Hashable
from functools import reduce
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pymc_tall._errors import NotTallError
from pymc_tall.formula import expressions as ex
from pymc_tall.formula.expressions import ONE, ZERO, Expr
from pymc_tall.formula.operations import Op
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.lazy import is_lazy
from pymc_tall.model.rules.blocks import Uneven
from pymc_tall.model.rules.scalarize import Scalarizer
from pymc_tall.model.rules.sources import Pick, Source


class Leaf(NamedTuple):
    """Row i reads the entry ``cell`` of a latent variable's row ``pick.positions[i]``."""

    var: Variable
    cell: int
    pick: Pick


def row_axis(graph: Graph, var: Variable) -> int:
    """Return the longest axis."""
    return int(np.argmax(graph.shape(var) or [1]))


def length(graph: Graph, var: Variable) -> int:
    """Return the length of that axis."""
    return max(graph.shape(var), default=1)


class Reading(Scalarizer):
    """The ``formula`` of some rows of an array. Readings of the same rows share ``sources``."""

    def __init__(
        self, graph: Graph, array: Variable, pick: Pick, sources: dict[Hashable, Source]
    ) -> None:
        super().__init__(graph, latent=True)
        self._sources = sources
        if length(graph, array) == 1:
            raise NotTallError("a sum that does not split ties its entries together")
        try:
            total = ex.total(list(self.rows(array, row_axis(graph, array), pick).flat))
        except Uneven:
            raise NotTallError("it enters sums of uneven length") from None
        valid = reduce(ex.multiply, dict.fromkeys(self.row_checks), ONE)
        self.formula = ex.switch(valid, total, ex.MINUS_INFINITY)
        parts = list(ex.walk([self.formula]))
        self.leaves: dict[Expr, Leaf] = {e: e.payload for e in parts if e.op == Op.ARGUMENT}
        tables = [e.payload for e in parts if e.op == ex.LOOKUP]
        tables += [e.payload[0] for e in parts if e.op == ex.COEFFICIENT]
        if any(map(graph.by_latent, tables + self.row_free_checks)):
            raise NotTallError("an operation reads it as a whole")

    def _follow(self, var: Variable, axis: int, pick: Pick) -> np.ndarray:
        if var.owner and hasattr(var.owner.inputs[0].type, "dims"):  # it sheds its dims' names
            var = var.owner.inputs[0]
        if var not in self.graph.latent:
            return super()._follow(var, axis, pick)
        if axis != row_axis(self.graph, var):
            raise NotTallError("each row reads many of its entries")
        shape = [1 if k == axis else n for k, n in enumerate(self.graph.shape(var))]
        cells = (Leaf(var, cell, pick) for cell in range(np.prod(shape)))
        return np.array([ex.make(Op.ARGUMENT, payload=x) for x in cells], object).reshape(shape)

    def row_free(self, var: Variable) -> np.ndarray:
        if self.graph.by_latent(var):
            raise NotTallError("every row reads the same entries of it")
        return super().row_free(var)

    def lookup(self, table: Variable, position: Expr) -> Expr:
        if position.op != Op.CONSTANT:
            return super().lookup(table, position)
        return self.row_free(table).flat[int(position.payload)]

    def runs_over_rows(self, var: Variable, axis: int) -> bool:
        return self.graph.by_latent(var) or super().runs_over_rows(var, axis)

    def source(self, var: Variable, value: np.ndarray, axis: int, pick: Pick) -> np.ndarray:
        """Masks and indices are often the same in all rows of a kind, and then they vanish."""
        found = super().source(var, value, axis, pick)
        for k, e in enumerate(found.flat):
            if e.op == ex.DATA and not is_lazy(array := e.payload[0].array):
                column = array[:, e.payload[1]]
                if column.dtype.kind in "biu" and column.min() == column.max():
                    found.flat[k] = ex.constant(column[0])
        return found

    def is_read(self, leaf: Expr) -> Expr:
        """Return an expression of the data that is 0 in the rows where a mask hides ``leaf``."""
        found = {leaf: ONE}
        for e in ex.walk([self.formula], stop=lambda e: not e.by_parameter):
            if not any(own := [found.get(arg) for arg in e.args]):
                continue
            marks, masks = [x or ZERO for x in own], [x for x in e.args if not x.by_parameter]
            if e.op == Op.SWITCH and not e.args[0].by_parameter:
                found[e] = ex.switch(e.args[0], marks[1], marks[2])
            elif e.op == Op.MUL and masks:
                found[e] = ex.switch(masks[0], marks[0] + marks[1], ZERO)
            else:
                found[e] = reduce(
                    lambda a, b: a if a is b else ex.switch(a, ONE, b), filter(None, own)
                )
        return found[self.formula]
