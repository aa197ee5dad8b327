"""Let PyMC compute or simulate one variable for given draws, on a chunk of the rows at a time.

All that depends on the data alone, such as a lag or a column's mean, is computed on all rows and then
cut. The rest of the graph is rebuilt for a chunk, and checked against the whole.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import clone_replace
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Reshape, SpecifyShape

from pymc_tall._compat import total_sizes, without_named_dims
from pymc_tall._errors import BadDataError
from pymc_tall._streams import stream
from pymc_tall.model.checks import slips
from pymc_tall.model.graph.facts import Graph, aligned
from pymc_tall.model.graph.stand_ins import StandIns
from pymc_tall.model.outcomes import log_density, uncensored


class Simulator:
    """``draws`` has those of each free variable along its first axis. Any other is simulated too.

    With ``ask``, one of ``outcomes.py``, it computes that in place of a replicate.
    """

    def __init__(
        self,
        model: pm.Model,
        name: str,
        draws: Mapping[Variable, np.ndarray],
        data: Any,
        ask: Callable | None = None,
    ) -> None:
        self.name, self.ask, self._draws = name, ask, list(draws.values())
        self._inputs = [pt.tensor(dtype=rv.dtype, shape=x.shape[1:]) for rv, x in draws.items()]
        known = dict(zip(draws, self._inputs))
        # The cells of a predictor that were not missing are data.
        for rv in model.observed_RVs:
            stem = rv.name.removesuffix("_observed")
            if name not in (rv.name, stem) and f"{stem}_unobserved" in model.named_vars:
                known[rv] = model.rvs_to_values[rv]
        given = [model[name], model.rvs_to_values.get(model[name], model[name])]
        typed = {rv: rv.type.filter_variable(x) for rv, x in known.items()}
        outputs = without_named_dims(clone_replace(given, typed))
        # A row's density is that of what was seen of it, counted once.
        rv = (
            outputs[0].owner.inputs[0]
            if outputs[0].owner and total_sizes(outputs[0])
            else outputs[0]
        )
        rv, self._limits = (rv, {}) if ask is log_density else uncensored(rv)
        self._output = pt.atleast_1d(ask(rv, outputs[-1]) if ask else rv)
        self._observed = outputs[-1]
        stand_ins = None if data is None else StandIns(model, data, outputs)
        point = {var: np.asarray(x[0]) for var, x in zip(self._inputs, self._draws)}
        graph = self._graph = Graph(point, stand_ins.values() if stand_ins else None)
        slips.check_shapes(graph, name, self._output)
        slips.check_indices(graph, name, self._output, set())
        slips.check_finite(graph, name, self._output)
        self.shape = graph.shape(self._output)
        lengths = {len(column) for column in stand_ins.columns.values()} if stand_ins else set()
        if graph.is_remote(self._output) and outputs[0].ndim and lengths.isdisjoint(self.shape):
            raise BadDataError(
                f"{name!r} would have the shape {self.shape}, not the rows of data. Name all its "
                "columns in data, or give it shape=x.shape for a column x."
            )

    def observed(self) -> np.ndarray:
        """Return the observed values."""
        return np.atleast_1d(np.asarray(self._graph.value(self._observed, lazy=True)))

    def limits(self) -> dict[str, np.ndarray]:
        """Return the limits at which single rows are censored, by side."""
        values = {
            side: np.asarray(self._graph.value(x, lazy=True)) for side, x in self._limits.items()
        }
        return {side: np.broadcast_to(x, self.shape) for side, x in values.items()}

    def compile(self, axis: int, rows: int, seed: int) -> None:
        """Prepare to work on up to so many rows, which run along ``axis``."""
        self._axis, n = axis, self.shape[axis]
        self._copy = _Copy(self._graph, self._output, n, n, inline=False)
        for renumber in (False, True) if rows < n else ():
            with suppress(Exception):  # operations refuse other shapes in many ways
                part = _Copy(self._graph, self._output, n, rows, renumber=renumber)
                size = min(2 * rows, n) if self._graph.is_remote(self._output) else n
                if part.agrees(_Copy(self._graph, self._output, n, size, renumber=renumber)):
                    self._copy = part
                    break
        self._function = pm.pytensorf.compile(
            [*self._inputs, *self._copy.columns],
            pt.moveaxis(self._copy.output, axis, 0),
            random_seed=int(stream(seed, self.name).integers(2**62)),
            on_unused_input="ignore",
        )

    def __call__(self, draws: np.ndarray, rows: range, out: np.ndarray) -> np.ndarray:
        """Fill ``out`` with the values of some rows, as (draws, rows, other axes)."""
        size = self._copy.size
        for first in range(rows.start, rows.stop, size):
            start = min(first, self.shape[self._axis] - size)  # all chunks are equally long
            columns, stop = self._copy.chunk(start), min(first + size, rows.stop)
            for k, target in zip(draws, out):
                values = self._function(*(np.asarray(x[k]) for x in self._draws), *columns)
                target[first - rows.start : stop - rows.start] = values[
                    first - start : stop - start
                ]
        return out


class _Copy:
    """A graph for ``size`` of its n rows, whose columns of data are inputs.

    With ``renumber``, a column 0, 1, 2, … counts the rows of the chunk, as in ``p[arange(n), y]``.
    """

    def __init__(
        self,
        graph: Graph,
        output: Variable,
        n: int,
        size: int,
        inline: bool = True,
        renumber: bool = False,
    ) -> None:
        self._graph, self._n, self.size = graph, n, size
        self._inline, self._renumber = inline, renumber
        self.columns: dict[Variable, Any] = {}
        self._new: dict[Variable, Variable] = {var: var for var in graph.point}
        self._drawn: list[Variable] = []  # the random arrays
        self._tested: list[Variable] = []  # what they are drawn from, and the output
        self.output = self._copy(output)
        self._tested.append(self.output)

    def chunk(self, start: int) -> list[np.ndarray]:
        """Return the columns for the rows from ``start``."""
        parts = [self._cut(value, start, self._n) for value in self.columns.values()]
        if any(hasattr(part, "dask") for part in parts):
            import dask  # it is optional

            parts = dask.compute(*parts)  # together, so that a file is read once
        return [aligned(part, var.dtype) for var, part in zip(self.columns, parts)]

    def agrees(self, longer: "_Copy") -> bool:
        """Say whether the last rows of a ``longer`` copy come out the same, from the same draws."""
        point, start = self._graph.point, longer.size - self.size
        whole = Graph(point | dict(zip(longer.columns, longer.chunk(0))))
        values = whole.values(longer._drawn + longer._tested)
        values = [self._cut(x, start, longer.size) for x in values]
        part = Graph(point | dict(zip([*self.columns, *self._drawn], self.chunk(start) + values)))
        pairs = zip(part.values(self._tested), values[len(self._drawn) :])
        return all(
            np.shape(a) == np.shape(b) and np.allclose(a, b, 1e-5, 0, True) for a, b in pairs
        )

    def _cut(self, value: Any, start: int, length: int) -> Any:
        rows = slice(start, start + self.size)
        return value[tuple(rows if n == length else slice(None) for n in np.shape(value))]

    def _copy(self, var: Variable) -> Variable:
        if var not in self._new:
            graph = self._graph
            if isinstance(var.type, RandomType) and len(getattr(var.owner, "inputs", ())) < 2:
                # Seeding the model's own generator would change the model.
                self._new[var] = pytensor.shared(np.random.default_rng(len(self._new)))
            elif graph.by_parameter(var) or graph.is_random(var):
                if isinstance(var.owner.op, OpFromGraph) and self._inline:
                    self._new[var] = self._copy(graph.inlined(var))
                else:
                    self._new.update(zip(var.owner.outputs, self._apply(var.owner)))
            elif isinstance(var.type, pt.TensorType) and self._n in (shape := graph.shape(var)):
                shape = tuple(self.size if n == self._n else n for n in shape)
                value = graph.value(var, lazy=True)
                may_count = self._renumber and "int" in var.dtype and not graph.is_remote(var)
                if may_count and np.array_equal(value.ravel(), np.arange(self._n)):
                    self._new[var] = pt.constant(np.arange(self.size).reshape(shape))
                else:
                    self._new[var] = pt.tensor(dtype=var.dtype, shape=shape)
                    self.columns[self._new[var]] = value
            else:
                self._new[var] = var.type.make_constant(graph.value(var))
        return self._new[var]

    def _apply(self, node: Apply) -> Sequence[Variable]:
        op, graph = node.op, self._graph
        if isinstance(op, (SpecifyShape, CheckAndRaise)) and self._inline:
            return [self._copy(node.inputs[0])]
        inputs = [self._copy(x) for x in node.inputs]
        shape = [self.size if n == self._n else n for n in graph.shape(node.outputs[-1])]
        if isinstance(op, (pt.basic.Alloc, Reshape)):
            return [(pt.reshape if isinstance(op, Reshape) else pt.broadcast_to)(inputs[0], shape)]
        if not isinstance(op, RandomVariable):
            return op.make_node(*inputs).outputs
        inputs[1] = pt.as_tensor(shape[: len(shape) - op.ndim_supp], dtype="int64", ndim=1)
        outputs = op.make_node(*inputs).outputs
        self._tested += inputs[2:]
        self._drawn.append(outputs[-1])
        return outputs
