"""Slips in a model's data that show in its graph, found before anything large is computed."""

from contextlib import suppress
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Reshape
from pytensor.tensor.type import TensorType

from pymc_tall import _compat
from pymc_tall._errors import BadDataError, NotTallError
from pymc_tall.model.checks.refusals import MANY_ROWS
from pymc_tall.model.graph.facts import Graph, steps
from pymc_tall.model.graph.lazy import first_true, is_lazy
from pymc_tall.model.graph.traversal import is_product

_HUGE = 2**28  # entries, or 2 GB: data alone may make a smaller square, as a kernel does
_FEW_ENTRIES = 50  # a shorter index is written by hand, where −1 means the last entry


def arrays_behind(graph: Graph, var: Variable) -> list[Variable]:
    """Return the arrays of data from which ``var`` is computed."""
    leaves = graph.data_behind(var)
    return [v for v in leaves if isinstance(v.type, TensorType) and graph.size(v) > 1]


def _listed(graph: Graph, var: Variable) -> str:
    shown = (
        f"{repr(v.name) if v.name else 'an unnamed array'} has the shape {graph.shape(v)}"
        for v in arrays_behind(graph, var)
    )
    return ", ".join(dict.fromkeys(shown)) or "it reads no data"


def misfit(graph: Graph, where: str, var: Variable) -> BadDataError:
    """Return the error for an operation whose inputs have shapes that do not go together."""
    shapes = ", ".join(dict.fromkeys(str(graph.shape(i)) for i in var.owner.inputs))
    return BadDataError(
        f"In {where}, {var.owner.op} is given the shapes {shapes}, whose lengths do not fit: "
        f"{_listed(graph, var)}. Give every column the same rows, and every coefficient the "
        "length of its data. With pm.set_data, replace all the columns."
    )


def check_shapes(graph: Graph, name: str, logp: Variable) -> None:
    """Refuse arrays that do not fit together, or that pair each row with every other."""
    order = list(steps(graph, logp))
    for var in order:
        if not fits(graph, var):
            raise misfit(graph, repr(name), var)
    data = arrays_behind(graph, logp)
    n = max((length for v in data for length in graph.shape(v)), default=0)
    if n < MANY_ROWS or any(hasattr(v.owner.op, "core_op") and not is_product(v) for v in order):
        return  # a square that is factorised is no slip, and has a message of its own
    # More than half the rows on an axis counts as all, since a lag or a mask drops some.
    squares = [v for v in order if sum(2 * length > n for length in graph.shape(v)) > 1]
    is_table = any(4 * graph.size(v) > n * n for v in data)
    if not is_table and any(graph.by_parameter(v) or graph.size(v) > _HUGE for v in squares):
        shape = " × ".join(f"{length:,}" for length in graph.shape(squares[0]))
        raise NotTallError(
            f"In {name!r}, {squares[0].owner.op} pairs each row with every other, in an array of "
            f"the shape {shape}: {_listed(graph, squares[0])}. If an (n, 1) column has met an (n,) "
            "vector by mistake, flatten it with .ravel(). Otherwise use NUTS."
        )


def check_finite(graph: Graph, name: str, var: Variable) -> None:
    """Refuse a NaN in the arrays in memory that ``var`` reads."""
    for data in arrays_behind(graph, var):
        if (
            "float" in data.dtype
            and not graph.is_remote(data)
            and np.isnan(graph.value(data)).any()
        ):
            raise BadDataError(
                f"Row {first_true(np.isnan(graph.value(data)))[0]} of {name!r} reads NaN from "
                f"{repr(data.name) if data.name else 'a predictor'}. Drop such rows "
                "(DataFrame.dropna) or fill them in."
            )


def fits(graph: Graph, var: Variable) -> bool:
    """Say whether the shapes of the inputs of ``var`` go together."""
    op, inputs = var.owner.op, var.owner.inputs
    if is_product(var):
        return graph.shape(inputs[0])[-1] == graph.shape(inputs[1])[-2]
    if isinstance(op, Reshape):
        return graph.size(var) == graph.size(inputs[0])
    if isinstance(op, _compat.GET_ITEM):
        inputs = [i for i in inputs[1:] if isinstance(i.type, TensorType) and i.dtype != "bool"]
    elif not isinstance(op, Elemwise):
        return True
    shapes = [graph.shape(i)[::-1] for i in inputs]
    axes = range(max(map(len, shapes), default=0))
    return all(len({s[k] for s in shapes if len(s) > k} - {1}) < 2 for k in axes)


def check_indices(graph: Graph, name: str, logp: Variable, done: set) -> None:
    """Refuse an index that is out of range in any row, or a missing code. It skips those ``done``."""
    for var in steps(graph, logp):
        if not isinstance(var.owner.op, _compat.GET_ITEM + _compat.SET_ITEM):
            continue
        lengths = list(graph.shape(var.owner.inputs[0]))
        for item in _compat.index_of(var.owner):
            is_array = isinstance(getattr(item, "type", None), TensorType)
            if is_array and item.dtype == "bool":
                if graph.shape(item) != tuple(lengths[: item.ndim]):
                    raise misfit(graph, repr(name), var)
                del lengths[: item.ndim]
            elif not _compat.is_new_axis(item):
                length = lengths.pop(0)
                if not (is_array and item.ndim) or graph.by_parameter(item) or not graph.size(item):
                    continue
                if (key := (graph.canonical(item), length)) not in done:
                    done.add(key)
                    with suppress(NotTallError):  # Dask cannot compute it; the rules will say so
                        _check_index(graph, name, item, length)


def _check_index(graph: Graph, name: str, var: Variable, length: int) -> None:
    index = graph.value(var, lazy=True)
    ends: Any = np.stack([index.min(), index.max()])  # in Dask, one read serves both
    low, high = map(int, np.asarray(ends))
    graph.passes += is_lazy(index)

    def shown(where: Any) -> tuple[str, str]:
        place, names = first_true(where), [v.name for v in arrays_behind(graph, var) if v.name]
        row = place[int(np.argmax(index.shape))]
        return f"Row {row} of {name!r}", f"{names[-1] if names else 'index'} = {int(index[place])}"

    if low < -length or high >= length:
        row, value = shown(index >= length if high >= length else index < -length)
        raise BadDataError(
            f"{row} has a group index beyond the model's groups ({value}), which are {length:,}. "
            "Correct the index, or give the variable that it indexes more entries. After "
            "pm.set_data with new groups, model.set_dim(name, length, coord_values) does that."
        )
    if (low, high) == (-1, length - 1) and (is_lazy(index) or index.size >= _FEW_ENTRIES):
        row, value = shown(index == -1)
        raise BadDataError(
            f"{row} has the index -1 ({value}), pandas' code for a missing category. It would join "
            f"the last group, which other rows reach as {high}. Drop such rows, or give them a "
            "group of their own."
        )
