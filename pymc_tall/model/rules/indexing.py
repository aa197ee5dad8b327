"""How the row axis passes through indexing.

``a[g]`` can mean two things. If ``a`` is a table of coefficients, each row looks up one. If ``a``
itself runs over rows, as in ``mu[mask]``, the index is handed on down to the data. Both readings are
exact, so choosing between them is only a matter of speed.
"""

import math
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
from pymc_tall.model.graph.lazy import is_lazy, needs_all_rows, resolved
from pymc_tall.model.graph.traversal import adds_up
from pymc_tall.model.rules.arithmetic import ABSENT, elementwise, ties_rows
from pymc_tall.model.rules.blocks import IN_CHUNKS, block_totals, membership
from pymc_tall.model.rules.rearranging import as_indexing
from pymc_tall.model.rules.scalarize import Scalarizer, rule
from pymc_tall.model.rules.sources import Pick

# A whole table is computed for each θ, so one far larger than θ costs as much as a pass.
_LARGEST_TABLE, _PER_PARAMETER = 1_000_000, 100
_FEW_OPTIONS = 16  # a row may compute so many entries to choose one, as of its categories


class _Index:
    """An index, with one entry for each axis of the array: a slice or an integer array."""

    def __init__(self, s: Scalarizer, var: Variable) -> None:
        self.shape = s.graph.shape(var.owner.inputs[0])
        self.entries: list[Any] = []
        self.variables: dict[int, Variable] = {}  # the graphs behind the arrays, by axis
        self.lazy: dict[int, Any] = {}  # the arrays that are in Dask, by axis
        self.latent: set[int] = set()  # the axes along which a latent value chooses
        items, value = _compat.index_of(var.owner), partial(_value, s, var)
        # For each axis of the result: the axis that is sliced, None for a new one, or "arrays".
        layout = []
        for item in items:
            if isinstance(var.owner.op, _compat.GET_ITEM) and _is_latent(s, item):
                self.latent.add(len(self.entries))
                layout.append(self._add(np.broadcast_to(0, s.graph.shape(item)), item))
            else:
                layout.append(self._add(resolved(item, value), item))
        layout += [self._add(slice(None)) for _ in self.shape[len(self.entries) :]]

        # NumPy's rule: the arrays' axes stand where the arrays do, or first if those are apart.
        arrays = [e for e in self.entries if isinstance(e, np.ndarray)]
        self.array_shape = np.broadcast_shapes(*(a.shape for a in arrays))
        places = [k for k, entry in enumerate(layout) if entry == "arrays"]
        self.first = places[0] if places and places[-1] - places[0] < len(places) else 0
        rest = [entry for entry in layout if entry != "arrays"]
        self.layout = rest[: self.first] + ["arrays"] * len(self.array_shape) + rest[self.first :]

    def _add(self, entry: Any, item: Any = None) -> Any:
        """Let ``entry``, the value of ``item``, index the next axes. Return its part in the layout."""
        axis = len(self.entries)
        if entry is None:
            return None
        if isinstance(entry, slice):
            self.entries.append(entry)
            return axis
        if is_lazy(entry):  # rows read it through its variable; here only its shape matters
            self.lazy[axis], entry = entry, np.broadcast_to(0, entry.shape)
        if np.asarray(entry).dtype == bool:  # a mask is one integer array for each of its axes
            self.entries += entry.nonzero()
        else:
            self.entries.append(np.asarray(entry))
            if isinstance(item.type, TensorType):
                self.variables[axis] = item
        return "arrays"

    def apply(self, array: np.ndarray, changes: dict[int, Any]) -> np.ndarray:
        """Index ``array``, with other entries for some axes."""
        entries = [changes.get(axis, entry) for axis, entry in enumerate(self.entries)]
        taken = np.asarray(array[tuple(entries)], array.dtype)
        new_axes = tuple(k for k, entry in enumerate(self.layout) if entry is None)
        return np.expand_dims(taken, new_axes)


def _is_latent(s: Scalarizer, item: Any) -> bool:
    return "int" in getattr(item, "dtype", "") and s.graph.by_latent(item)


def _value(s: Scalarizer, var: Variable, item: Variable) -> Any:
    """Return the value of a variable in the index of ``var``."""
    if s.graph.by_parameter(item):
        remedy = "for a class z of each group g, write mu[z][g], not mu[z[g]]"
        raise ties_rows(var, f"has an index that depends on the parameters ({remedy})")
    entry = s.graph.value(item, lazy=True)
    if is_lazy(entry) and entry.dtype == bool:
        raise needs_all_rows(var)
    return entry


@rule(*_compat.GET_ITEM)
def _get(s: Scalarizer, var: Variable, axis: int, pick: Pick) -> np.ndarray:
    x, index = var.owner.inputs[0], _Index(s, var)
    sliced = index.layout[axis]
    if sliced != "arrays" and not index.latent:
        inner = Pick.of(pick.take(range(index.shape[sliced])[index.entries[sliced]]))
        return index.apply(s.rows(x, sliced, inner), {sliced: slice(None)})

    # The rows run along one axis of the index arrays. Find the arrays that vary along it.
    from_end = axis - index.first - len(index.array_shape)
    trailing = (1,) * (var.ndim - index.first - len(index.array_shape))
    positions, zeros = {}, {}
    for x_axis, entry in enumerate(index.entries):
        if isinstance(entry, np.ndarray) and entry.ndim >= -from_end and entry.shape[from_end] > 1:
            row_axis, length = entry.ndim + from_end, index.shape[x_axis]
            if x_axis in index.variables:
                raw = s.rows(index.variables[x_axis], row_axis, pick)
            else:
                raw = s.source(var.owner.inputs[-1], entry, row_axis, pick)
            zeros[x_axis] = np.zeros(raw.shape, int)
            wrapped = elementwise(partial(_wrap_index, length=length), raw)
            positions[x_axis] = wrapped.reshape(raw.shape + trailing)

    if index.latent and (sliced != "arrays" or index.latent - positions.keys()):
        raise ties_rows(var)
    if index.latent and index.latent == positions.keys():
        return _select(partial(index.apply, s.row_free(x)), zeros, positions, index.shape)
    is_wasted = s.is_wasted(x, var) and not index.latent
    for x_axis in sorted(positions.keys() - index.latent):
        entry, length = index.entries[x_axis], index.shape[x_axis]
        n_options = math.prod(index.shape[k] for k in positions if k != x_axis)
        if s.runs_over_rows(x, x_axis) or (is_wasted and n_options <= _FEW_OPTIONS < length):
            if x_axis not in index.lazy:  # a row may read several, as in ``mu[alternatives]``
                each = np.moveaxis(entry, from_end, -1).reshape(-1, entry.shape[from_end])
                picks = (Pick.of(np.asarray(pick.take(e), np.int64) % length) for e in each)
            elif entry.size == entry.shape[from_end] == length and _counts_rows(index.lazy[x_axis]):
                picks = (p for p in [pick])
            else:
                continue
            try:
                inside = np.concatenate([s.rows(x, x_axis, p) for p in picks], x_axis)
            except NotTallError:
                continue
            zeros[x_axis] = np.arange(zeros[x_axis].size).reshape(zeros[x_axis].shape)
            others = {k: p for k, p in positions.items() if k != x_axis}
            return _select(partial(index.apply, inside), zeros, others, index.shape)

    if index.lazy.keys() - positions.keys():
        raise needs_all_rows(var)
    if is_wasted and s.may_gather and not s.graph.is_remote(var):
        # Move the index down, as in (a[:, None] + b)[i, j] = a[i] + b[j]. Where it stops is a table.
        s.may_gather = False
        try:
            entries = as_indexing(s.graph, var)
            return s.rows(entries, axis - (var.ndim - entries.ndim), pick)
        except IndexError:  # a pass will name the row whose index is out of range
            pass
        finally:
            s.may_gather = True
    table = s.graph.canonical(x)
    if (size := s.graph.size(table)) > max(_PER_PARAMETER * s.graph.n_parameters, _LARGEST_TABLE):
        raise ties_rows(var, f"reads a table of {size:,} entries that does not run row by row")
    chosen = {x_axis: positions.pop(x_axis) for x_axis in index.latent}

    def look_up(fixed: dict) -> np.ndarray:
        flat = index.apply(np.arange(size).reshape(index.shape), fixed).astype(object)
        for x_axis, position in positions.items():
            flat = position * float(np.prod(index.shape[x_axis + 1 :])) + flat
        return elementwise(partial(s.lookup, table), flat)

    return _select(look_up, zeros, chosen, index.shape)


def _counts_rows(index: Any) -> bool:
    """Say whether an index in Dask is 0, 1, 2 and so on, as in ``p[arange(n), y]``."""
    numbers = index.ravel()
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
    if index.lazy:
        raise ties_rows(var, IN_CHUNKS)
    result = s.rows(x, axis, pick).copy()
    entry, length = index.entries[axis], index.shape[axis]
    if len(index.entries) > 1 and all(np.ndim(e) == 1 for e in index.entries):
        return _set_cells(s, var, index, axis, pick, result)
    if isinstance(entry, slice):
        target, written = index.layout.index(axis), np.arange(length)[entry]
    elif (
        entry.ndim <= 1 and len(index.array_shape) == sum(map(np.ndim, index.entries)) == entry.ndim
    ):
        target, written = index.first, np.atleast_1d(entry % length)
    else:
        raise ties_rows(var)
    is_single = np.ndim(entry) == 0 and not isinstance(entry, slice)  # as in ``mu[0].set(...)``
    y_axis = ABSENT if is_single else target - (len(index.layout) - y.ndim)
    read = partial(s.rows, y, y_axis)
    is_written, values = _written(s, var, written, np.arange(len(written)), length, pick, read)
    places = index.apply(
        np.arange(result.size).reshape(result.shape),
        {axis: slice(None) if isinstance(entry, slice) else np.zeros((1,) * entry.ndim, int)},
    )
    before = result if adds_up(var) else result.copy()
    for place, value in np.broadcast(places, values):
        old = before.flat[place]
        new = value if var.owner.op.set_instead_of_inc else old + value
        result.flat[place] = ex.choose(is_written, new, old)
    return result


def _written(
    s: Scalarizer,
    var: Variable,
    targets: np.ndarray,
    entries: np.ndarray,
    length: int,
    pick: Pick,
    read: Callable[[Pick], np.ndarray],
    is_in_place: bool = False,
) -> tuple[Expr, np.ndarray]:
    """Return whether a row is written to, and with what, if ``entries`` go to the rows ``targets``.

    With ``is_in_place``, entry i is for row i or for none. Each row then reads its own, whether or not
    it is written to. A scan would otherwise read each earlier step anew for each choice of rows.
    """
    origin = np.full(length, -1)
    origin[targets] = entries
    if np.count_nonzero(origin >= 0) < len(targets) and adds_up(var):
        return ex.ONE, block_totals(s, var, membership(targets, entries, length), pick, read)
    origin = np.asarray(pick.take(origin))
    is_written = s.source(var.owner.inputs[0], origin >= 0, 0, Pick.of(range(len(origin))))
    return is_written.item(), read(pick if is_in_place else Pick.of(origin.clip(0)))


def _set_cells(
    s: Scalarizer, var: Variable, index: _Index, axis: int, pick: Pick, result: np.ndarray
) -> np.ndarray:
    """Write to single cells of a matrix, as PyMC does to join missing and observed values."""
    y, given = var.owner.inputs[1], np.broadcast_arrays(*index.entries)
    cells = [cell % length for cell, length in zip(given, index.shape)]
    read, length = partial(s.rows, y, y.ndim - 1), index.shape[axis]
    is_in_place = np.array_equal(cells[axis], np.arange(length))
    for place in np.ndindex(result.shape):
        is_here = [cell == at for k, (cell, at) in enumerate(zip(cells, place)) if k != axis]
        if len(entries := np.flatnonzero(np.all(is_here, axis=0))):
            targets, old = cells[axis][entries], result.item(place)
            is_written, value = _written(s, var, targets, entries, length, pick, read, is_in_place)
            new = value.item() if var.owner.op.set_instead_of_inc else old + value.item()
            result[place] = ex.choose(is_written, new, old)
    return result
