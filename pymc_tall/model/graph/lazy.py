"""Operations on the columns of ``data=``, which stay Dask arrays until a result is small."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape
from pytensor.tensor.subtensor import Subtensor

from pymc_tall import _compat
from pymc_tall._errors import NotTallError
from pymc_tall.model.graph.traversal import is_elementwise
from pymc_tall.model.rules.elementwise import as_function

_LONG = 2**20  # a longer ``arange`` is made in blocks of this size, 8 MB, so that it is never whole
_REDUCTIONS = {
    ps.Add: "sum", ps.Mul: "prod", ps.Maximum: "max", ps.Minimum: "min", ps.AND: "all", ps.OR: "any"
}  # fmt: skip


def is_lazy(value: Any) -> bool:
    """Say whether ``value`` is a Dask array. Dask may not be installed."""
    return hasattr(value, "__dask_graph__")


def needs_all_rows(var: Variable) -> NotTallError:
    """Return the error for a variable that cannot be computed block by block."""
    return NotTallError(
        f"{var.owner.op if var.owner else repr(var.name)} needs all the rows of data= at once. "
        "Compute it beforehand, with Dask, and give it to the model as a constant or a column"
    )


def first_true(where: Any) -> tuple[int, ...]:
    """Return the place of the first true entry of an array, in memory or in Dask."""
    return tuple(map(int, np.unravel_index(int(where.ravel().argmax()), where.shape)))


def shuffle(array: Any, new_order: tuple) -> Any:
    """Do to an array, in memory or in Dask, what a DimShuffle does."""
    kept = [axis for axis in new_order if axis != "x"]
    dropped = [axis for axis in range(array.ndim) if axis not in kept]
    index = [None if axis == "x" else slice(None) for axis in new_order] + [0] * len(dropped)
    return array.transpose(kept + dropped)[*index, ...]


def drops_rows(var: Variable) -> bool:
    """Say whether ``var`` is a reduction or a single row, such as ``x.mean()`` or ``x[0]``."""
    return var.owner is not None and var.ndim < var.owner.inputs[0].ndim


def lazily(var: Variable, inputs: list) -> Any:
    """Return ``var`` as a Dask array, or None if its inputs are plain and it is not long."""
    import dask.array as da

    op = var.owner.op
    if not any(map(is_lazy, inputs)):
        is_range = isinstance(op, pt.basic.ARange) and "int" in var.dtype
        if is_range and len(range(*map(int, inputs))) > _LONG:
            return da.arange(*map(int, inputs), chunks=_LONG)
        return None
    x = inputs[0]
    if isinstance(op, ViewOp) or is_elementwise(var.owner, (ps.Identity, ps.Second)):
        return x
    if isinstance(op, DimShuffle):
        return shuffle(x, op.new_order)
    if isinstance(op, Elemwise):
        function = np.asarray if isinstance(op.scalar_op, ps.Cast) else as_function(op.scalar_op)
        return da.core.elemwise(partial(_quietly, function, var.dtype), *inputs, dtype=var.dtype)
    if isinstance(op, CAReduce) and type(op.scalar_op) in _REDUCTIONS:
        wide = x.astype("float64" if "float" in var.dtype else var.dtype)  # as PyTensor adds up
        return getattr(wide, _REDUCTIONS[type(op.scalar_op)])(axis=op.axis).astype(var.dtype)
    if isinstance(op, Reshape) and not is_lazy(inputs[1]):
        return x.reshape(tuple(map(int, inputs[1])))
    if isinstance(op, Subtensor) and not any(map(is_lazy, inputs[1:])):
        value = dict(zip(var.owner.inputs[1:], map(int, inputs[1:]))).__getitem__
        return x[tuple(resolved(item, value) for item in _compat.index_of(var.owner))]
    if isinstance(op, _compat.GET_ITEM) and not is_lazy(x):  # a small table, as in country[group]
        index, *others = _compat.index_of(var.owner)
        if not others and inputs[1:] and index is var.owner.inputs[1] and "int" in index.dtype:
            new = list(range(index.ndim, var.ndim))
            chunks = (*inputs[1].chunks, *zip(x.shape[1:]))
            take = partial(np.take, x, axis=0)
            return inputs[1].map_blocks(take, new_axis=new, chunks=chunks, dtype=var.dtype)
    raise needs_all_rows(var)


def _quietly(function: Callable[..., np.ndarray], dtype: str, *blocks: Any) -> np.ndarray:
    if "float" in dtype:  # NumPy would take the log of a uint8 in float16
        blocks = tuple(
            b if b.dtype.kind == "f" else b.astype(dtype) for b in map(np.asarray, blocks)
        )
    with np.errstate(all="ignore"):
        return np.asarray(function(*blocks), dtype)


def resolved(item: Any, value: Callable[[Variable], Any]) -> Any:
    """Return an item of an index, with values in place of its variables."""
    if isinstance(item, slice):
        return slice(*(resolved(part, value) for part in (item.start, item.stop, item.step)))
    return value(item) if isinstance(item, Variable) else item
