"""Operations that PyTensor keeps whole, spelled out in indexing and arithmetic."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.extra_ops import SearchsortedOp
from pytensor.tensor.signal.conv import Convolve1d
from pytensor.tensor.sort import SortOp
from pytensor.tensor.subtensor import Subtensor

from pymc_tall import _compat
from pymc_tall.model.checks.refusals import FEWEST_ROWS, PastLimit
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.traversal import all_inputs, ancestors

MOST_STEPS = 500  # of a scan or a filter: each is written out, and differentiated in Python
_MOST_OPTIONS = 64  # among which a row chooses by one comparison each


def spelled_out(graph: Graph, roots: Sequence[Variable]) -> list[Variable]:
    """Return ``roots``, or copies without the ops of ``_SPELLINGS`` where those act on many rows."""
    new: dict[Variable, Variable] = {}
    for old in ancestors(roots, inputs=all_inputs):
        if (node := old.owner) is None:
            continue
        if old not in new and any(i in new for i in node.inputs):
            inputs = [new.get(i, i) for i in node.inputs]
            new.update(zip(node.outputs, node.clone_with_new_inputs(inputs, False).outputs))
        var = new.get(old, old)
        while var.owner and graph.by_parameter(var) and (plain := _spell(graph, var)) is not None:
            new[old] = var = plain.astype(old.dtype)
    return [new.get(root, root) for root in roots]


def _spell(graph: Graph, var: Variable) -> Variable | None:
    op = getattr(var.owner.op, "core_op", var.owner.op)
    for types, spelling in _SPELLINGS.items():
        if isinstance(op, types) and var.ndim and not any(map(graph.varies, var.owner.inputs)):
            arrays = [x for x in var.owner.inputs if isinstance(x.type, pt.TensorType)]
            is_long = any(graph.is_remote(x) or graph.size(x) >= FEWEST_ROWS for x in arrays)
            return spelling(graph, var, op) if is_long else None
    return None


def _chosen(index: Variable, options: Sequence[Variable]) -> Variable:
    """Return ``options[index]`` for each entry, and NaN where there is no such option."""
    pairs = enumerate(options)
    return reduce(lambda rest, p: pt.switch(pt.eq(index, p[0]), p[1], rest), pairs, np.nan)


def _convolution(graph: Graph, var: Variable, op: Convolve1d) -> Variable | None:
    """y_t = Σ_k w_k x_(t − k), where w is the shorter of the two."""
    *pair, is_full = var.owner.inputs
    w, x = sorted(pair, key=lambda v: graph.shape(v)[-1])
    lags, length = graph.shape(w)[-1], graph.shape(x)[-1]
    if lags > MOST_STEPS:
        return None
    if not graph.value(is_full).all():
        parts = [w[..., k, None] * x[..., lags - 1 - k : length - k] for k in range(lags)]
    else:
        times = [np.arange(length + lags - 1) - k for k in range(lags)]
        parts = [
            pt.switch((t >= 0) & (t < length), w[..., k, None] * x[..., t.clip(0, length - 1)], 0)
            for k, t in enumerate(times)
        ]
    return reduce(pt.add, parts)


def _choice(graph: Graph, var: Variable, op: pt.basic.Choose) -> Variable | None:
    index, options = var.owner.inputs
    is_array = isinstance(options.type, pt.TensorType)  # or else a list of them
    n = graph.shape(options)[0] if is_array else len(options.owner.inputs)
    if op is not var.owner.op or n > _MOST_OPTIONS:
        return None
    index = {"wrap": index % n, "clip": index.clip(0, n - 1)}.get(op.mode, index)
    return _chosen(index, [options[k] for k in range(n)] if is_array else options.owner.inputs)


def _sorted(graph: Graph, var: Variable, op: SortOp) -> Variable | None:
    """Sort a short axis by swapping neighbours."""
    x, *rest = var.owner.inputs
    if op is not var.owner.op:
        return None
    axis = (int(graph.value(rest[0])) if rest else op.axis) % x.ndim
    if (n := graph.shape(x)[axis]) ** 2 > 4 * _MOST_OPTIONS:  # it takes n² / 2 swaps
        return None
    parts = [x[(slice(None),) * axis + (k,)] for k in range(n)]
    for k in (k for last in range(n) for k in reversed(range(last))):
        parts[k : k + 2] = pt.minimum(*parts[k : k + 2]), pt.maximum(*parts[k : k + 2])
    return pt.stack(parts, axis)


def _rank(graph: Graph, var: Variable, op: SearchsortedOp) -> Variable | None:
    """A value's place among sorted knots is the number of them below it."""
    knots, x, *sorter = var.owner.inputs
    if sorter or graph.size(knots) != (n := graph.shape(knots)[-1]) or n > _MOST_OPTIONS:
        return None
    below = pt.lt if op.side == "left" else pt.le
    return reduce(pt.add, [below(knots.ravel()[k], x).astype("int64") for k in range(n)])


def _entry(graph: Graph, var: Variable, op: Subtensor) -> Variable | None:
    """An index into one vector: vectorised, as in ``pt.interp``, or computed from real parameters."""
    table, *items = var.owner.inputs
    if len(items) != 1 or "int" not in getattr(index := items[0], "dtype", ""):
        return None
    if not table.ndim or graph.size(table) != (n := graph.shape(table)[-1]):
        return None
    if op is not var.owner.op:
        return table.ravel()[index] if var.ndim == index.ndim == table.ndim - 1 else None
    parameters = [v for v in ancestors([index]) if v in graph.point]
    if table.ndim > 1 or not index.ndim or {v.dtype[0] for v in parameters} != {"f"}:
        return None
    index = pt.switch(index < 0, index + n, index)
    return _chosen(index, [table[k] for k in range(n)]) if n <= _MOST_OPTIONS else None


_SPELLINGS: dict[type | tuple, Callable[..., Variable | None]] = {
    Convolve1d: _convolution,
    pt.basic.Choose: _choice,
    SortOp: _sorted,
    SearchsortedOp: _rank,
    _compat.GET_ITEM: _entry,
}


def unrolled(graph: Graph, node: Apply, along_rows: bool) -> list[Variable]:
    """Return the outputs of a scan without the scan, or none if that cannot be done."""
    op, info, outer = node.op, node.op.info, node.inputs
    inputs, outputs = _compat.inner_graph(op)
    if info.as_while or info.n_mit_mot or info.n_untraced_sit_sot or graph.by_parameter(outer[0]):
        return []
    n, sequences = int(graph.value(outer[0])), op.outer_seqs(outer)
    fixed, taps = op.outer_non_seqs(outer), info.mit_sot_in_slices + info.sit_sot_in_slices
    if along_rows:
        if taps:
            return []
        whole = dict(zip(inputs, [x[:n] for x in sequences] + fixed))
        stacks = vectorize_graph(outputs, whole)
        stacks = [pt.broadcast_to(x, graph.shape(like)) for x, like in zip(stacks, node.outputs)]
        return spelled_out(graph, stacks)
    if n > MOST_STEPS:
        raise PastLimit(f"a scan has {n:,} steps, and the limit is {MOST_STEPS}")
    # Each output that is fed back begins with its initial values.
    starts = op.outer_mitsot(outer) + op.outer_sitsot(outer)
    series = [[x[k] for k in range(-min(lags))] for x, lags in zip(starts, taps)]
    series += [[] for _ in range(info.n_nit_sot)]
    nodes = list(toposort(outputs))
    for t in range(n):
        past = [values[lag] for values, lags in zip(series, taps) for lag in lags]
        now = dict(zip(inputs, [x[t] for x in sequences] + past + fixed))
        for inner in nodes:  # ``clone_replace`` would copy all earlier steps too
            given = [now.get(x, x) for x in inner.inputs]
            now |= zip(inner.outputs, inner.clone_with_new_inputs(given, strict=False).outputs)
        for values, output in zip(series, outputs):
            values.append(now.get(output, output))
    return spelled_out(graph, [pt.stack(values) for values in series])
