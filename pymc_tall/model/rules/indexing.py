"""How the row axis passes through indexing.

``a[g]`` can mean two things. If ``a`` is a table of coefficients, each row looks up its own. If ``a``
itself runs over rows, as in ``mu[mask]``, the index is handed on down to the data. Both readings are
exact, so choosing between them is only a matter of speed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.type import TensorType

from pymc_tall import _compat
from pymc_tall._errors import NotTallError
from pymc_tall.formula import expressions as ex
from pymc_tall.formula.expressions import Expr
from pymc_tall.formula.operations import Op
from pymc_tall.model.graph.lazy import is_lazy, needs_all_rows
from pymc_tall.model.rules.scalarize import (
    Scalarizer,
    broadcast_input,
    elementwise,
    rule,
    ties_rows,
)
from pymc_tall.model.rules.sources import Pick


class _Index:
    """An index, with one entry for each axis of the array: a slice or an integer array."""

    def __init__(self, s: Scalarizer, var: Variable) -> None:
        self.entries: list[Any] = []
        self.variables: dict[int, Variable] = {}  # the graphs behind the arrays, by axis
        self.lazy: dict[int, Any] = {}  # the arrays that are in Dask, by axis
        # For each axis of the result: the axis that is sliced, None for a new one, or "arrays".
        layout: list[Any] = []

        def value(item: Any) -> Any:
            if not isinstance(item, Variable):
                return item
            if s.graph.by_parameter(item):
                raise ties_rows(var, "has an index that depends on the parameters")
            entry = s.graph.value(item, lazy=True)
            if is_lazy(entry) and entry.dtype == bool:
                raise needs_all_rows(var)
            return entry

        for item in _compat.index_of(var.owner):
            is_slice = isinstance(item, slice)
            entry = (
                slice(*map(value, (item.start, item.stop, item.step))) if is_slice else value(item)
            )
            if entry is None or isinstance(entry, slice):
                layout.append(entry and len(self.entries))
                self.entries += [entry] if entry else []
                continue
            layout.append("arrays")
            if is_lazy(entry):  # rows read it through its variable; here only its shape matters
                self.lazy[len(self.entries)] = entry
                entry = np.broadcast_to(0, entry.shape)
            if np.asarray(entry).dtype == bool:
                self.entries += entry.nonzero()
            else:
                if isinstance(item.type, TensorType):
                    self.variables[len(self.entries)] = item
                self.entries.append(np.asarray(entry))
        self.shape = s.graph.shape(var.owner.inputs[0])
        layout += range(len(self.entries), len(self.shape))
        self.entries += [slice(None)] * (len(self.shape) - len(self.entries))

        # NumPy's rule: the arrays' axes stand where the arrays do, or first if those are apart.
        arrays = [e for e in self.entries if isinstance(e, np.ndarray)]
        self.array_shape = np.broadcast_shapes(*(a.shape for a in arrays))
        places = [k for k, entry in enumerate(layout) if entry == "arrays"]
        self.first = places[0] if places and places[-1] - places[0] < len(places) else 0
        rest = [entry for entry in layout if entry != "arrays"]
        self.layout = rest[: self.first] + ["arrays"] * len(self.array_shape) + rest[self.first :]

    def apply(self, array: np.ndarray, changes: dict[int, Any]) -> np.ndarray:
        """Index ``array``, with other entries for some axes."""
        entries = [changes.get(axis, entry) for axis, entry in enumerate(self.entries)]
        taken = np.asarray(array[tuple(entries)], array.dtype)
        new_axes = tuple(k for k, entry in enumerate(self.layout) if entry is None)
        return np.expand_dims(taken, new_axes)


@rule(*_compat.GET_ITEM)
def _get(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    x, index = var.owner.inputs[0], _Index(s, var)
    sliced = index.layout[axis]
    if sliced != "arrays":
        inner = Pick.of(pick.take(range(index.shape[sliced])[index.entries[sliced]]))
        return index.apply(s.rows(x, sliced, inner), {sliced: slice(None)})

    # The rows run along one axis of the index arrays. Find the arrays that vary along it.
    from_end = axis - index.first - len(index.array_shape)
    trailing = (1,) * (var.ndim - index.first - len(index.array_shape))
    positions, zeros = {}, {}
    for own_axis, entry in enumerate(index.entries):
        if isinstance(entry, np.ndarray) and entry.ndim >= -from_end and entry.shape[from_end] > 1:
            row_axis, length = entry.ndim + from_end, index.shape[own_axis]
            if own_axis in index.variables:
                raw = s.rows(index.variables[own_axis], row_axis, pick)
            else:
                raw = s.source(var.owner.inputs[-1], entry, row_axis, pick)
            zeros[own_axis] = np.zeros(raw.shape, int)
            wrapped = elementwise(partial(_wrap_index, length=length), raw)
            positions[own_axis] = wrapped.reshape(raw.shape + trailing)

    for own_axis in positions:
        entry, length = index.entries[own_axis], index.shape[own_axis]
        if length > s.graph.n_parameters:
            if own_axis not in index.lazy:  # a row may read several, as in ``mu[alternatives]``
                each = np.moveaxis(entry, from_end, -1).reshape(-1, entry.shape[from_end])
                picks = (Pick.of(np.asarray(pick.take(e), np.int64) % length) for e in each)
            elif entry.size == entry.shape[from_end] == length and _counts_rows(
                s, index.variables[own_axis]
            ):
                picks = (own for own in [pick])
            else:
                continue
            try:
                inside = np.concatenate([s.rows(x, own_axis, own) for own in picks], own_axis)
            except NotTallError:
                continue
            zeros[own_axis] = np.arange(zeros[own_axis].size).reshape(zeros[own_axis].shape)
            others = {k: p for k, p in positions.items() if k != own_axis}
            return _select(partial(index.apply, inside), zeros, others, index.shape)

    if index.lazy.keys() - positions.keys():
        raise needs_all_rows(var)
    table = s.graph.twin(x)
    if (size := s.graph.size(table)) > max(100 * s.graph.n_parameters, 1_000_000):
        raise ties_rows(var, f"reads a table of {size:,} entries that does not run row by row")
    flat = index.apply(np.arange(size).reshape(index.shape), zeros).astype(object)
    for own_axis, position in positions.items():
        flat = position * float(np.prod(index.shape[own_axis + 1 :])) + flat
    return elementwise(partial(s.lookup, table), flat)


def _counts_rows(s: Scalarizer, var: Variable) -> bool:
    """Say whether an index in Dask is 0, 1, 2 and so on, as in ``p[arange(n), y]``."""
    numbers = s.graph.value(var, lazy=True).ravel()
    return bool(numbers[0] == 0) and bool((np.diff(numbers) == 1).all())


def _wrap_index(i: Expr, length: int) -> Expr:
    """Count negative indices from the end, and turn those out of range into NaN."""
    i = ex.switch(ex.compare(Op.LESS, i, ex.ZERO), i + length, i)
    inside = ex.compare(Op.LESS_EQUAL, ex.ZERO, i) * ex.compare(Op.LESS, i, ex.constant(length))
    return ex.switch(inside, i, ex.constant(np.nan))


def _select(
    take: Callable[[dict], np.ndarray], fixed: dict, varying: dict[int, np.ndarray], shape: tuple
) -> np.ndarray:
    """Let each row's data choose among the row's own entries, as in ``p[i, y[i]]``."""
    if not varying:
        return take(fixed)
    (axis, position), *rest = varying.items()
    result = _select(take, fixed, dict(rest), shape)
    for k in range(1, shape[axis]):
        is_k = elementwise(partial(ex.compare, Op.EQUAL, ex.constant(k)), position)
        option = _select(take, fixed | {axis: fixed[axis] + k}, dict(rest), shape)
        result = elementwise(ex.choose, is_k, option, result)
    return result


@rule(*_compat.SET_ITEM)
def _set(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    (x, y), index = var.owner.inputs[:2], _Index(s, var)
    result = s.rows(x, axis, pick).copy()
    entry, length = index.entries[axis], index.shape[axis]
    if isinstance(entry, slice):
        target, written = index.layout.index(axis), np.arange(length)[entry]
    elif entry.ndim == len(index.array_shape) == 1 and sum(map(np.ndim, index.entries)) == 1:
        target, written = index.first, entry % length
    else:
        raise ties_rows(var)
    # For each row, the entry of y that is written to it, or −1.
    origin = np.full(length, -1)
    origin[written] = np.arange(len(written))
    if np.count_nonzero(origin >= 0) < len(written):
        raise ties_rows(var, "writes to a row more than once")
    origin = np.asarray(pick.take(origin))
    values = broadcast_input(s, y, len(index.layout), target, Pick.of(origin.clip(0)))
    places = index.apply(
        np.arange(result.size).reshape(result.shape),
        {axis: slice(None) if isinstance(entry, slice) else np.zeros(1, int)},
    )
    is_written = ex.ONE
    if origin.min() < 0:
        is_written = s.source(x, origin >= 0, 0, Pick.of(range(len(origin)))).item()
    for place, value in np.broadcast(places, values):
        old = result.flat[place]
        new = value if var.owner.op.set_instead_of_inc else old + value
        result.flat[place] = ex.choose(is_written, new, old)
    return result
