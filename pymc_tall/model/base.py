"""The base and the coefficients: all of logp that reads no rows, as functions for the kernels."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from itertools import chain

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.basic import Variable

from pymc_tall._compat import FunctionPointer
from pymc_tall.formula import expressions as ex
from pymc_tall.kernels import density as kernel
from pymc_tall.kernels.density import Density, DirectRows, Polynomial
from pymc_tall.kernels.transport import UNCHANGED, Transport
from pymc_tall.model.concavity import is_concave
from pymc_tall.model.graph.facts import Graph
from pymc_tall.model.interpreted import teach_numba, whole_base
from pymc_tall.model.prices import base_cost, density_cost
from pymc_tall.model.rebuilder import Rebuilder, vector


class Parameters:
    """θ: the model's unconstrained value variables, as one vector. Discrete ones are rounded."""

    def __init__(self, point: Mapping[str, np.ndarray], angles: Iterable[str] = ()) -> None:
        ends = np.cumsum([value.size for value in point.values()])
        self.blocks = {
            name: (slice(int(end) - value.size, int(end)), value.shape, value.dtype)
            for (name, value), end in zip(point.items(), ends)
        }
        self.starts = {name: where.start for name, (where, _, _) in self.blocks.items()}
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
        roots, self._d = [*parts, *coefficients], len(parameters.initial)
        rebuilder, self.cost = Rebuilder(graph, parameters.starts, roots), base_cost(graph, roots)
        self.is_concave = is_concave(graph, parts, coefficients)  # proved, with φ affine in θ
        # With no rows there are no coefficients. Any one will do, and spares all code a special case.
        self.table_ends = np.cumsum([graph.size(piece) for piece in coefficients] or [1])
        self.n_coefficients = int(self.table_ends[-1])
        of_parts, of_phi = (list(map(rebuilder.entries, x)) for x in (parts, coefficients))
        if all(of_parts + of_phi) and not adjustable:
            base, phi = ex.total([*chain(*of_parts)]), [*chain(*of_phi)] or [ex.ZERO]
            self._functions, self._constants = whole_base(base, phi, self._d)
        else:
            self._compile(rebuilder, parts, coefficients, adjustable)

    def _compile(
        self,
        rebuilder: Rebuilder,
        parts: Sequence[Variable],
        coefficients: Sequence[Variable],
        adjustable: bool,
    ) -> None:
        theta, d, v = rebuilder.theta, self._d, vector(self.n_coefficients)
        pieces = rebuilder.joined(coefficients) or [(theta[:1] * np.float64(0), 1)]
        ends = np.cumsum([size for _, size in pieces])
        products = ((x * v[end - size : end]).sum() for (x, size), end in zip(pieces, ends))
        (phi,) = rebuilder.resolved([pt.concatenate([x for x, _ in pieces])])
        sums = [rewrite_pregrad(rebuilder.total(parts)), pt.add(np.float64(0), *products)]
        base, v_dot_phi = rebuilder.resolved(sums, has_pullback=True)
        if adjustable:
            power, precision, shift = map(
                rebuilder.lift, (np.ones(()), np.zeros((d, d)), np.zeros(d))
            )
            base = power * base + (theta * (shift - (precision * theta).sum(axis=1) / 2)).sum()
        gradient = pytensor.grad(base + v_dot_phi, theta, disconnected_inputs="ignore")
        self._constants, constants, (phi, *outputs) = rebuilder.packed(
            [phi, base[None], gradient.astype("float64")]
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
        direct: Sequence[DirectRows] = (),
        power: float = 1.0,
        transport: Transport = UNCHANGED,
    ) -> Density:
        """Return (base + direct rows + polynomial) × power, for use in this process."""
        density = kernel.new_density(
            self._functions, self._constants, transport, self._d, polynomial, direct, power
        )
        density.cost = self.cost + density_cost(polynomial, direct, transport)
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
    rebuilder = Rebuilder(graph, parameters.starts, parts)
    outputs = rebuilder.resolved([rebuilder(part).ravel() for part in parts])
    lifted, constants, outputs = rebuilder.packed(outputs)
    teach_numba()
    function = pytensor.function([rebuilder.theta, constants], outputs, on_unused_input="ignore")
    return lambda theta: function(theta, lifted)


def _compile(inputs: list[Variable], outputs: list[Variable], signature: object) -> FunctionPointer:
    teach_numba()  # its import sets filters that the block would undo
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Numba will use object mode")  # slower, but right
        # This rewrite would let an index that is out of range read another array's constants.
        mode = pytensor.compile.get_mode("NUMBA").excluding("local_subtensor_merge_integer")
        function = pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")
        return FunctionPointer(function, signature)
