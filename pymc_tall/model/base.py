"""The base and the coefficients: all of logp that reads no rows, compiled by PyTensor."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from importlib import import_module

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.tensor.type import TensorType

from pymc_tall._compat import FunctionPointer
from pymc_tall.kernels import density as kernel
from pymc_tall.kernels.density import Density, ExactRows, Polynomial
from pymc_tall.kernels.transport import UNCHANGED, Transport
from pymc_tall.model.concavity import is_concave
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.graph.traversal import ancestors, inputs_read
from pymc_tall.model.graph.varying import VaryingShape
from pymc_tall.model.prices import base_cost, density_cost

_LARGEST_CONSTANT = 1  # larger arrays are arguments, so that other data reuses the compiled code


class Parameters:
    """θ: the model's unconstrained value variables, as one vector. Discrete ones are rounded."""

    def __init__(self, point: Mapping[str, np.ndarray], angles: Iterable[str] = ()) -> None:
        ends = np.cumsum([value.size for value in point.values()])
        self.blocks = {
            name: (slice(int(end) - value.size, int(end)), value.shape, value.dtype)
            for (name, value), end in zip(point.items(), ends)
        }
        self.initial = self.ravel(point)
        lengths = np.diff(ends, prepend=0)
        self.sizes = np.repeat(lengths, lengths)  # for each entry: that of its variable
        self.is_discrete = self.marks([n for n, value in point.items() if value.dtype.kind != "f"])
        self.is_angle = self.marks(angles)  # logp repeats itself with each turn of these

    def marks(self, names: Iterable[str]) -> np.ndarray:
        """Mark the entries of θ that belong to some value variables."""
        marked = np.zeros(len(self.initial), bool)
        for name in names:
            marked[self.blocks[name][0]] = True
        return marked

    @property
    def slices(self) -> list[slice]:
        """Where each variable lies in θ."""
        return [where for where, _, _ in self.blocks.values()]

    def ravel(self, point: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return a copy of ``point`` as a vector."""
        return np.concatenate([np.ravel(point[name]) for name in self.blocks], dtype=float)

    def unravel(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        """Return a copy of ``theta`` as a point."""
        point = {}
        for name, (where, shape, dtype) in self.blocks.items():
            part = theta[where] if dtype.kind == "f" else theta[where].round()
            point[name] = part.reshape(shape).astype(dtype)
        return point


class Base:
    """The compiled functions θ → base and θ → φ. They hold no rows and no reference to the model."""

    def __init__(
        self,
        graph: Graph,
        parameters: Parameters,
        parts: Sequence[Variable],
        coefficients: Sequence[Variable],
        adjustable: bool = False,
    ) -> None:
        rebuilder, self.cost = (
            _Rebuilder(graph, parameters),
            base_cost(graph, [*parts, *coefficients]),
        )
        self.is_concave = is_concave(graph, parts, coefficients)  # proved, with φ affine in θ
        theta = rebuilder.theta
        base = pt.add(np.float64(0), *(rebuilder(part).astype("float64").sum() for part in parts))
        pieces = [rebuilder(piece) for piece in coefficients]
        sizes = [graph.size(piece) for piece in coefficients]
        # With no rows there are no coefficients. Any one will do, and spares all code a special case.
        pieces, sizes = (pieces, sizes) if pieces else ([theta[:1] * np.float64(0)], [1])
        ends, v = np.cumsum(sizes), _vector(sum(sizes))
        v_dot_phi = pt.add(
            np.float64(0),
            *((piece * v[end - size : end]).sum() for piece, size, end in zip(pieces, sizes, ends)),
        )
        d = self._d = len(parameters.initial)
        if adjustable:
            power, precision, shift = map(
                rebuilder.lift, (np.ones(()), np.zeros((d, d)), np.zeros(d))
            )
            base = power * base + (theta * (shift - (precision * theta).sum(axis=1) / 2)).sum()
        base = rewrite_pregrad(base)
        gradient = pytensor.grad(base + v_dot_phi, theta, disconnected_inputs="ignore")
        self.n_coefficients, self.table_ends = int(ends[-1]), ends  # of the arrays that make up φ
        self._constants, constants, (phi, *outputs) = rebuilder.packed(
            [pt.concatenate(pieces), base[None], gradient.astype("float64")]
        )
        # Two functions, since v is the rows' gradient at φ: one would have to run twice.
        self._functions = (
            _compile([theta, constants], [phi], kernel.COEFFICIENTS_SIGNATURE),
            _compile([theta, v, constants], outputs, kernel.BASE_SIGNATURE),
        )

    def adjusted(self, power: float, precision: np.ndarray, shift: np.ndarray) -> "Base":
        """Return power × base + shift·θ − θᵀ precision θ / 2. The base must be ``adjustable``."""
        new, last = copy(self), np.concatenate([[power], precision.ravel(), shift])
        new._constants = np.concatenate([self._constants[: -len(last)], last])
        new.is_concave &= bool(power >= 0 and np.linalg.eigvalsh(precision)[0] >= 0)
        return new

    @property
    def prior(self) -> Density:
        """The base alone, for use in this process."""
        return self.density(Polynomial.zero(self.n_coefficients))

    def density(
        self,
        polynomial: Polynomial,
        exact: Sequence[ExactRows] = (),
        power: float = 1.0,
        transport: Transport = UNCHANGED,
    ) -> Density:
        """Return (base + exact rows + polynomial) × power, for use in this process."""
        density = kernel.new_density(
            self._functions, self._constants, transport, self._d, polynomial, exact, power
        )
        density.cost = self.cost + density_cost(polynomial, exact, transport)
        return density

    def to_model(self, transport: Transport, w: np.ndarray) -> np.ndarray:
        """Return a chain's θ in the model's own coordinates."""
        theta = transport.to_model(w)
        return self._placed(transport, theta)[1] if len(transport.local.places) else theta

    def from_model(self, transport: Transport, theta: np.ndarray) -> np.ndarray:
        """Undo ``to_model``."""
        if len(places := transport.local.places):
            (m, s), theta = self._placed(transport, theta)[2:, : len(places)], theta.copy()
            theta[places] = (theta[places] - m) / s
        return transport.from_model(theta)

    def _placed(self, transport: Transport, w: np.ndarray) -> np.ndarray:
        nothing = Polynomial.zero(self.n_coefficients)
        return kernel.placed(self.density(nothing, transport=transport), w)


def by_entry(
    graph: Graph, parameters: Parameters, parts: Sequence[Variable]
) -> Callable[[np.ndarray], list[np.ndarray]]:
    """Compile θ → the entries of some parts of the base, which the base itself only adds up."""
    rebuilder = _Rebuilder(graph, parameters)
    lifted, constants, outputs = rebuilder.packed([rebuilder(part).ravel() for part in parts])
    function = pytensor.function([rebuilder.theta, constants], outputs, on_unused_input="ignore")
    return lambda theta: function(theta, lifted)


def _compile(inputs: list[Variable], outputs: list[Variable], signature: object) -> FunctionPointer:
    import_module("pytensor.link.numba.dispatch")  # it sets filters that the block would undo
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Numba will use object mode")  # slower, but right
        function = pytensor.function(inputs, outputs, mode="NUMBA", on_unused_input="ignore")
        return FunctionPointer(function, signature)


class _Rebuilder:
    """Copies a graph so that its only inputs are θ and one vector of constants."""

    def __init__(self, graph: Graph, parameters: Parameters) -> None:
        self._graph, self.theta = graph, _vector(len(parameters.initial))
        self._lifted: dict[Variable, np.ndarray] = {}
        self._new: dict[Variable, Variable] = {}
        for var in graph.point:
            where, shape, _ = parameters.blocks[var.name]
            value = _shaped(self.theta, where.start, shape)
            if "float" in var.dtype:
                self._new[var] = value.astype(var.dtype)
            else:
                self._new[var] = disconnected_grad(pt.round(value).astype(var.dtype))

    def __call__(self, root: Variable) -> Variable:
        if not self._graph.by_parameter(root):
            return self._fixed(root)
        for var in ancestors([root], self._new):
            if self._graph.by_parameter(var) and var not in self._new:
                self._copy(var)
        return self._new[root]

    def _copy(self, var: Variable) -> None:
        node = var.owner
        inputs = [self(i) for i in inputs_read(var)]
        if len(inputs) < len(node.inputs):  # the other input only lends its shape
            self._new[var] = pt.broadcast_to(inputs[0], self._graph.shape(var))
        elif isinstance(node.op, VaryingShape):
            self._new[var] = inputs[0].shape
        elif hasattr(node.inputs[0].type, "dims"):  # a value variable that sheds its dims' names
            self._new[var] = inputs[0]
        elif isinstance(node.op, CheckParameterValue):
            valid = pt.all([pt.as_tensor(condition) for condition in inputs[1:]])
            self._new[var] = pt.switch(valid, inputs[0], -np.inf)
        else:
            self._new.update(zip(node.outputs, node.op.make_node(*inputs).outputs))

    def lift(self, value: np.ndarray) -> Variable:
        """Return a variable that stands for an array of constants."""
        self._lifted[var := pt.tensor(dtype="float64", shape=value.shape)] = value.ravel()
        return var

    def packed(self, outputs: list[Variable]) -> tuple[np.ndarray, Variable, list[Variable]]:
        """Return all constants end to end, an input for them, and ``outputs`` that read it."""
        arrays = [np.zeros(1), *self._lifted.values()]
        starts = np.cumsum(list(map(len, arrays))).tolist()
        vector = _vector(starts[-1])
        slices = {var: _shaped(vector, k, var.type.shape) for var, k in zip(self._lifted, starts)}
        return (
            np.concatenate(arrays, dtype=float),
            vector,
            graph_replace(outputs, slices, strict=False),
        )

    def _fixed(self, var: Variable) -> Variable:
        canonical = self._graph.canonical(var)
        if canonical not in self._new:
            value = self._graph.value(var)
            is_real = isinstance(var.type, TensorType) and var.dtype.startswith("float")
            if is_real and value.size > _LARGEST_CONSTANT:
                self._new[canonical] = self.lift(value).astype(var.dtype)
            else:
                self._new[canonical] = var.type.make_constant(value)
        return self._new[canonical]


def _vector(length: int) -> Variable:
    """Its slices have static shapes. Checks of them would take seconds to compile."""
    return pt.tensor(dtype="float64", shape=(int(length),))


def _shaped(vector: Variable, start: int, shape: tuple[int, ...]) -> Variable:
    if not shape:
        return vector[start]
    part = vector[start : start + int(np.prod(shape))]
    return part if len(shape) == 1 else part.reshape(shape)
