"""Why a row has no finite log-likelihood, when the fault is not in its observed value."""

from contextlib import suppress
from threading import Lock
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.type import TensorType

from pymc_tall._errors import NotTallError
from pymc_tall.model.checks.slips import arrays_behind
from pymc_tall.model.graph.facts import Graph, steps
from pymc_tall.model.graph.lazy import first_true
from pymc_tall.model.graph.traversal import ancestors, is_elementwise
from pymc_tall.model.rules.scalarize import conjuncts

_SEARCHING = Lock()  # the threads of a pass may all find a bad row, and they share the graph


class Causes:
    """Searches a term's graph once a row has failed. A pickled copy has no graph, and finds none."""

    def __init__(self, graph: Graph | None = None, name: str = "", array: Any = None) -> None:
        self._graph, self._name, self._array = graph, name, array

    def __reduce__(self) -> tuple:
        return Causes, ()

    def spread(self) -> str | None:
        """Name the entry that spoils other rows than its own, through a mean or the like."""
        if (graph := self._graph) is None:
            return None
        with _SEARCHING, suppress(NotTallError):
            for var in steps(graph, self._array):
                combines = isinstance(var.owner.op, (CAReduce, CumOp)) and "float" in var.dtype
                if combines and not graph.by_parameter(var) and _not_finite(graph, var):
                    return self._origin(graph, var, f"other rows through {var.owner.op}")
        return None

    def in_a_block(self) -> str | None:
        """Name the row of the user's table that is not finite."""
        with _SEARCHING:
            return self._origin(self._graph, self._array, "its block") if self._graph else None

    def _origin(self, graph: Graph, var: Variable, spoiled: str) -> str | None:
        for source in (v for v in ancestors([var]) if not graph.by_parameter(v)):
            if (
                isinstance(source.type, TensorType)
                and graph.size(source) > 1
                and (place := _not_finite(graph, source))
            ):
                value = float(graph.value(source, lazy=True)[place])
                what = _names(graph, source) or "a predictor"
                what = f"{source.owner.op} of {what}" if source.owner else what
                column = f"column {place[-1]} of " if len(place) > 1 else ""
                return (
                    f"Row {place[0]} of {self._name!r} reads {'NaN' if np.isnan(value) else value} "
                    f"from {column}{what}, which spoils {spoiled}. Drop "
                    "such rows (DataFrame.dropna) or fill them in, then build the model again."
                )
        return None

    def invalid(self, row: int) -> str | None:
        """Name the parameter of the likelihood, or the divisor, that is invalid in ``row``."""
        if (graph := self._graph) is None:
            return None
        with _SEARCHING:
            order = list(steps(graph, self._array))
            for node in (var.owner for var in order if isinstance(var.owner.op, CheckAndRaise)):
                for condition in (part for c in node.inputs[1:] for part in conjuncts(c)):
                    if where := self._is_zero(graph, condition, row):
                        return (
                            f"{where} breaks the likelihood's condition {node.op.msg!r}. Correct "
                            "that argument of the likelihood, not the observed values."
                        )
            divisors = (v.owner.inputs[1] for v in order if is_elementwise(v.owner, ps.TrueDiv))
            for divisor in divisors:
                is_data = not graph.by_parameter(divisor) and arrays_behind(graph, divisor)
                if is_data and (where := self._is_zero(graph, divisor, row)):
                    return (
                        f"{where} divides by 0. Correct it, or drop the column if it is constant."
                    )
        return None

    def _is_zero(self, graph: Graph, var: Variable, row: int) -> str | None:
        """Say where ``var`` is 0 at the initial point, if that concerns ``row``."""
        with suppress(NotTallError):
            value, n = graph.value(var, lazy=True), max(graph.shape(self._array))
            names = _names(graph, var)
            through = f" (through {names})" if names else ""
            if n not in np.shape(value):
                return None if np.all(value) else f"Every row of {self._name!r}{through}"
            if not np.moveaxis(value, value.shape.index(n), 0)[row].all():
                return f"Row {row} of {self._name!r}{through}"
        return None


def _names(graph: Graph, var: Variable) -> str:
    return ", ".join(dict.fromkeys(repr(v.name) for v in graph.data_behind(var) if v.name))


def _not_finite(graph: Graph, var: Variable) -> tuple[int, ...] | None:
    """Return the place of the first entry that is NaN or infinite. A scalar's is (0,)."""
    if "float" not in getattr(var, "dtype", ""):
        return None
    bad = ~np.isfinite(graph.value(var, lazy=True))
    return (first_true(bad) or (0,)) if bad.any() else None
