"""Facts about the variables of a PyTensor graph, found without compiling or changing it."""

from collections import ChainMap, Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape

from pymc_tall import _compat
from pymc_tall.model.graph.lazy import drops_rows, is_lazy, lazily, needs_all_rows
from pymc_tall.model.graph.perform import perform
from pymc_tall.model.graph.traversal import ancestors, inputs_read, is_elementwise
from pymc_tall.model.graph.varying import Varying, told_shape

SMALL = 4096  # values up to this many entries are remembered: means and tables, but not columns
HEAD = 5000  # the first remote rows, which stand for all in checks that need them in memory


def _inherits(var: Variable, known: dict[Variable, bool]) -> bool:
    for v in ancestors([var], known):
        known[v] = any(known[parent] for parent in inputs_read(v))
    return known[var]


class Graph:
    """Shapes, values and dependence, for graphs of the parameters in ``point``.

    The ``remote`` values replace the model's own data, with other shapes. They may be Dask arrays.
    The ``latent`` variables count as parameters, but are no part of θ.
    """

    def __init__(
        self,
        point: Mapping[Variable, np.ndarray],
        remote: Mapping[Variable, Any] | None = None,
        latent: Mapping[Variable, np.ndarray] | None = None,
    ) -> None:
        self.point, self._remote, self.latent = dict(point), dict(remote or {}), dict(latent or {})
        self._values = dict(self._remote)
        self.passes = 0  # over the remote rows, each for a check, or a statistic such as a mean
        self.n_parameters = sum(value.size for value in point.values())
        self._by_parameter: dict[Variable, bool] = dict.fromkeys([*point, *self.latent], True)
        self._by_latent: dict[Variable, bool] = dict.fromkeys(self.latent, True)
        self._is_remote = {var: np.ndim(value) > 0 for var, value in self._values.items()}
        self._has_lazy = any(map(is_lazy, self._values.values()))
        self._shapes = {v: x.shape for v, x in (self.point | self.latent | self._values).items()}
        self._inlined: dict[Apply, list[Variable]] = {}
        self._canonical: dict[Variable, Variable] = {}
        self._by_structure: dict[Hashable, Variable] = {}
        # Says whether a shape depends on the parameters.
        self.varies = Varying(self.by_parameter, self.inlined, self._shape_nearby)

    def by_parameter(self, var: Variable) -> bool:
        """Say whether the value of ``var`` depends on the parameters."""
        return _inherits(var, self._by_parameter)

    def by_latent(self, var: Variable) -> bool:
        """Say whether the value of ``var`` depends on a latent variable."""
        return bool(self.latent) and _inherits(var, self._by_latent)

    def apart(self, latent: Collection[Variable]) -> "Graph":
        """Return the graph in which some of the parameters are latent."""
        point = {var: x for var, x in self.point.items() if var not in latent}
        new = Graph(point, self._remote, {v: x for v, x in self.point.items() if v in latent})
        new.passes, new._values = self.passes, self._values
        return new

    def is_remote(self, var: Variable) -> bool:
        """Say whether the value of ``var`` depends on the rows of ``data=``."""
        return bool(self._remote) and _inherits(var, self._is_remote)

    def in_memory(self) -> "Graph":
        """Return the graph on the first remote rows."""
        if not self._has_lazy:
            return self
        lengths = {len(value) for value in self._remote.values() if np.ndim(value)}
        n = min((length for length in lengths if length > HEAD), default=HEAD)

        def head(length: int) -> int:
            """A long table, with several entries for a row, keeps them all."""
            return min(length, HEAD) if length % n else length // n * HEAD

        heads = {
            var: aligned(x[: head(len(x))] if x.ndim else head(int(x)), var.dtype)
            for var, x in self._remote.items()
        }
        latent = {
            var: x[tuple(slice(head(k) if k in lengths else k) for k in x.shape)]
            for var, x in self.latent.items()
        }
        return Graph(self.point, heads, latent)

    def random_point(self, sd: float, rng: np.random.Generator) -> dict[Variable, np.ndarray]:
        """Return a Gaussian draw around ``point``."""
        given = (self.point | self.latent).items()
        return {var: rng.normal(x, sd, x.shape).astype(x.dtype) for var, x in given}

    def _shape_nearby(self, var: Variable, sd: float, rng: np.random.Generator) -> tuple[int, ...]:
        return self.value(var, self.random_point(sd, rng)).shape

    def data_behind(self, var: Variable) -> list[Variable]:
        """Return the constants and ``pm.Data`` from which ``var`` is computed."""
        return [v for v in ancestors([var]) if not v.owner and not self.by_parameter(v)]

    def is_random(self, var: Variable) -> bool:
        """Say whether ``var`` changes from one evaluation to the next."""
        return any(isinstance(v.type, RandomType) for v in ancestors([var]))

    def canonical(self, var: Variable) -> Variable:
        """Return one representative for all variables that are computed in the same way."""
        for v in ancestors([var], self._canonical):
            key: Hashable = v
            if isinstance(v, Constant) and isinstance(v.data, (np.ndarray, np.generic)):
                content = v.data.tobytes() if v.data.size <= SMALL else id(v.data)
                key = (v.type, v.data.shape, content)
            elif v.owner and len(inputs_read(v)) == len(v.owner.inputs):
                key = (v.owner.op, v.index, *(self._canonical[i] for i in v.owner.inputs))
            self._canonical[v] = self._by_structure.setdefault(key, v)
        return self._canonical[var]

    def inlined(self, var: Variable) -> Variable:
        """Return the output of a wrapped graph in terms of plain operations."""
        node = var.owner
        if node not in self._inlined:
            inputs, outputs = _compat.inner_graph(node.op)
            plain = graph_replace(outputs, dict(zip(inputs, node.inputs)), strict=False)
            self._inlined[node] = self.varies.exposed(plain)
        return self._inlined[node][var.index]

    def shape(self, var: Variable) -> tuple[int, ...]:
        """Return the shape of ``var``, if at all possible without computing it."""
        if var not in self._shapes:
            self._shapes[var] = tuple(int(length) for length in self._infer_shape(var))
        return self._shapes[var]

    def _infer_shape(self, var: Variable) -> Sequence:
        static, node = getattr(var.type, "shape", ()), var.owner
        if self._remote and node and any(n != 1 for n in static):  # they may be the stand-ins'
            if isinstance(node.op, SpecifyShape):
                return self.shape(node.inputs[0])
            if isinstance(node.op, pt.basic.Alloc):  # from ``shape=`` or ``dims=``; real rows win
                asked, given = self.values(node.inputs[1:]), self.shape(node.inputs[0])
                given = (1,) * (len(asked) - len(given)) + given
                return [a if n == 1 else n for a, n in zip(asked, given)]
        elif None not in static:
            return static
        if node is None:
            return self.value(var).shape
        if isinstance(node.op, Elemwise):
            return np.broadcast_shapes(*set(map(self.shape, node.inputs)))
        if isinstance(node.op, DimShuffle):
            lengths = self.shape(node.inputs[0])
            return [1 if axis == "x" else lengths[axis] for axis in node.op.new_order]
        if isinstance(node.op, OpFromGraph):
            return self.shape(self.inlined(var))
        told = told_shape(var, lambda x: [pt.constant(np.int64(n)) for n in self.shape(x)])
        return self.value(var, lazy=True).shape if told is None else self.values(told)

    def size(self, var: Variable) -> int:
        """Return the number of entries of ``var``."""
        return int(np.prod(self.shape(var), dtype=object))

    def value(
        self, var: Variable, point: Mapping[Variable, np.ndarray] | None = None, lazy: bool = False
    ) -> Any:
        """Compute one variable; see ``values``. With ``lazy``, it may come back as a Dask array."""
        value = self.values([var], point)[0]
        if is_lazy(value) and not lazy:
            raise needs_all_rows(var)
        return value

    def values(
        self, roots: Sequence[Variable], point: Mapping[Variable, np.ndarray] | None = None
    ) -> list:
        """Compute variables with each op's own Python code. Data comes back as a view."""
        live = self.latent | dict(self.point if point is None else point)
        order = list(ancestors(roots, ChainMap(live, self._values)))
        uses = Counter([*roots, *(parent for v in order for parent in inputs_read(v))])

        def read(var: Variable) -> Any:
            return live[var] if var in live else self._values[var]

        for var in order:
            with np.errstate(all="ignore"):
                result = self._compute(var, [read(parent) for parent in inputs_read(var)])
            keep = getattr(result, "size", 1) <= SMALL and not self.by_parameter(var)
            if keep and is_lazy(result) and drops_rows(var):
                result, self.passes = aligned(result.compute(), var.dtype), self.passes + 1
            (self._values if keep else live)[var] = result
            for parent in inputs_read(var):  # let go of whole columns as soon as possible
                uses[parent] -= 1
                if not uses[parent]:
                    live.pop(parent, None)
        return [read(root) for root in roots]

    def _compute(self, var: Variable, inputs: list) -> Any:
        node = var.owner
        if isinstance(var, SharedVariable):
            return var.get_value(borrow=True)
        if node is None:
            return var.data
        op = node.op
        if isinstance(op, (Shape, Shape_i)):
            shape = np.array(self.shape(node.inputs[0]), np.int64)
            return shape if isinstance(op, Shape) else np.asarray(shape[op.i])
        if self._remote and isinstance(op, SpecifyShape):
            return inputs[0]
        if isinstance(op, pt.basic.AllocEmpty):  # its garbage would differ from run to run
            return np.broadcast_to(np.zeros((), var.dtype), self.shape(var))
        if isinstance(op, pt.basic.Alloc) and not self.varies(var):
            return np.broadcast_to(inputs[0], self.shape(var))
        if self._has_lazy and (result := lazily(var, inputs)) is not None:
            return result
        if isinstance(op, CheckParameterValue):
            return inputs[0] if all(inputs[1:]) else np.full(np.shape(inputs[0]), -np.inf)
        if isinstance(op, OpFromGraph):
            return self.value(self.inlined(var), self.point | dict(zip(node.inputs, inputs)))
        if is_elementwise(node, ps.Second):
            return np.broadcast_to(inputs[0], self.shape(var))
        return perform(node, var.index, inputs)


def steps(graph: Graph, root: Variable) -> Iterator[Variable]:
    """Yield the computed variables that ``root`` reads, inputs first, within wrapped graphs too."""

    def inputs(var: Variable) -> Sequence[Variable]:
        is_wrapped = var.owner and isinstance(var.owner.op, OpFromGraph)
        return [graph.inlined(var)] if is_wrapped else inputs_read(var)

    return (var for var in ancestors([root], inputs=inputs) if var.owner)


def aligned(value: Any, dtype: str) -> np.ndarray:
    """What a Dask worker sends may lie at any address, and PyTensor refuses an odd one."""
    return np.require(np.asarray(value, dtype), requirements="A")
