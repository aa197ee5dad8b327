"""What sums, products and elementwise operations compute, on arrays of scalar expressions.

These rules know nothing of rows: the caller says how to read an input. So they serve a row's
formula, its row-free parts and the slopes of the base alike.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.special import LogSoftmax, Softmax

from pymc_tall import _compat
from pymc_tall._errors import NotTallError
from pymc_tall.formula import expressions as ex
from pymc_tall.formula.expressions import Expr
from pymc_tall.formula.operations import Op
from pymc_tall.model.graph.data_arithmetic import formula_may_compute
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.lazy import shuffle
from pymc_tall.model.graph.traversal import is_elementwise, is_product
from pymc_tall.model.rules.elementwise import foreign_rule, native_rule

_MOST_OPERANDS = 31  # of a NumPy ufunc, beside its output
_log_sum_exp = partial(reduce, ex.logaddexp)

# (input, moved) → expressions. The input's axes line up with the result's as in broadcasting, except
# where ``moved`` maps an axis of the result to another of the input, or to one of the next two.
Read = Callable[[Variable, dict], np.ndarray]
ABSENT = -1  # the input is the same all along this axis
ACROSS = None  # the op combines the entries along this axis


def ties_rows(var: Variable, how: str = "works across rows") -> NotTallError:
    """Return the error for an operation that the row axis cannot pass through."""
    return NotTallError(f"the operation {var.owner.op} {how}")


def elementwise(function: Callable[..., Expr], *arrays: Any) -> np.ndarray:
    """Apply a function of expressions to each entry, with broadcasting."""
    if len(arrays) > _MOST_OPERANDS:
        entries = np.stack(np.broadcast_arrays(*arrays), axis=-1)
        return _reduce_axes(lambda args: function(*args), entries, (entries.ndim - 1,))[..., 0]
    with np.errstate(all="ignore"):  # NumPy would report comparisons with a NaN constant
        return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _reduce_axes(function: Callable[[list[Expr]], Expr], array: np.ndarray, axes: tuple) -> Any:
    """Combine the entries along ``axes``, which stay, with length 1."""
    shape = [1 if axis in axes else length for axis, length in enumerate(array.shape)]
    rest = [axis for axis in range(array.ndim) if axis not in axes]
    groups = array.transpose(rest + list(axes)).reshape(int(np.prod(shape)), -1)
    return np.array([function(list(group)) for group in groups], object).reshape(shape)


def axes_of(var: Variable) -> tuple[int, ...]:
    """Return the axes of its first input along which an op works."""
    axis, ndim = var.owner.op.axis, var.owner.inputs[0].ndim
    if axis is None or not ndim:  # PyTensor lets a scalar be summed along its "last axis"
        return tuple(range(ndim))
    return tuple(np.atleast_1d(axis) % ndim)


def native(graph: Graph, var: Variable) -> Callable[..., Expr] | None:
    """Return what ``var`` does to each entry, if it is elementwise and the kernels can do it."""
    if not is_elementwise(var.owner, ps.ScalarOp):
        return None
    if not (graph.by_parameter(var) or formula_may_compute(graph, var)):
        return None
    return native_rule(var.owner.op.scalar_op, var.owner.inputs[0].dtype, var.dtype)


def _elemwise(graph: Graph, var: Variable, read: Read) -> np.ndarray:
    node = var.owner
    if is_elementwise(node, ps.Second):
        return read(node.inputs[1], {})
    function = native(graph, var) or foreign_rule(node.op.scalar_op, len(node.inputs))
    if function is None:
        raise ties_rows(var, "cannot be computed row by row")
    return elementwise(function, *(read(i, {}) for i in node.inputs))


def _dimshuffle(graph: Graph, var: Variable, read: Read) -> np.ndarray:
    order = var.owner.op.new_order
    return shuffle(read(var.owner.inputs[0], dict(enumerate(order))), order)


def _reduction(graph: Graph, var: Variable, read: Read) -> np.ndarray:
    op, (x,), axes = var.owner.op, var.owner.inputs, axes_of(var)
    entries = read(x, dict(enumerate(axis for axis in range(x.ndim) if axis not in axes)))
    if not isinstance(op, CAReduce):
        return _reduce_axes(_log_sum_exp, entries, axes).squeeze(axes)
    if isinstance(op.scalar_op, ps.Add):
        return _reduce_axes(ex.total, entries, axes).squeeze(axes)
    combine = native_rule(op.scalar_op, x.dtype, var.dtype)
    if combine is None:
        raise ties_rows(var, "cannot be computed row by row")
    return _reduce_axes(partial(reduce, combine), entries, axes).squeeze(axes)


def _log_add_exp(graph: Graph, var: Variable, read: Read) -> np.ndarray:
    return elementwise(lambda *args: _log_sum_exp(args), *(read(i, {}) for i in var.owner.inputs))


def _softmax(graph: Graph, var: Variable, read: Read) -> np.ndarray:
    x = read(var.owner.inputs[0], dict.fromkeys(axes_of(var), ACROSS))
    logs = x - _reduce_axes(_log_sum_exp, x, axes_of(var))
    is_log = isinstance(var.owner.op, LogSoftmax)
    return logs if is_log else elementwise(partial(ex.make, Op.EXP), logs)


def _cumulative(graph: Graph, var: Variable, read: Read) -> np.ndarray:
    x = read(var.owner.inputs[0], dict.fromkeys(axes_of(var), ACROSS))
    return (np.cumsum if var.owner.op.mode == "add" else np.cumprod)(x, axis=var.owner.op.axis)


def _product(graph: Graph, var: Variable, read: Read) -> np.ndarray:
    a, b = var.owner.inputs
    left, right = read(a, {var.ndim - 1: ABSENT}), read(b, {var.ndim - 2: ABSENT})
    products = left[..., :, :, None] * right[..., None, :, :]
    return _reduce_axes(ex.total, products, (products.ndim - 2,)).squeeze(-2)


# The result may need broadcasting to the variable's shape, which the caller does.
_RULES: dict[type | tuple, Callable[[Graph, Variable, Read], np.ndarray]] = {
    (SpecifyShape, ViewOp, pt.basic.Alloc): lambda graph, var, read: read(var.owner.inputs[0], {}),
    Elemwise: _elemwise,
    DimShuffle: _dimshuffle,
    (CAReduce, *_compat.LOG_SUM_EXP): _reduction,
    _compat.LOG_ADD_EXP: _log_add_exp,
    (Softmax, LogSoftmax): _softmax,
    CumOp: _cumulative,
    OpFromGraph: lambda graph, var, read: read(graph.inlined(var), {}),  # last: some above are such
}


def arithmetic_rule(var: Variable) -> Callable[[Graph, Variable, Read], np.ndarray] | None:
    """Return the rule that computes ``var``, if there is one."""
    rules = (rule for types, rule in _RULES.items() if isinstance(var.owner.op, types))
    return _product if is_product(var) else next(rules, None)
