"""The proxy posterior: base, direct rows and proxy. Its cost does not depend on the number of rows.

PyTensor compiles the base and the coefficients. They arrive here as function pointers, so the
kernels that use a density are compiled once for all models. Where a density has a
transport, its callers' θ is in the chains' coordinates.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numba import typeof, types
from numba.experimental import structref

from pymc_tall._jit import add_scaled, assign, dot, inline_jit, inner_jit, jit
from pymc_tall._linking import Box, address_of, at_address, box_of, linked
from pymc_tall.kernels import local_scales
from pymc_tall.kernels.direct_rows import NO_ROWS, DirectRows, add_rows
from pymc_tall.kernels.local_scales import Functions
from pymc_tall.kernels.scattered import dot_at
from pymc_tall.kernels.transport import UNCHANGED, Transport, pull_back, push_forward

_IN, _OUT, _MATRIX = types.float64[::1], types.float64[:], types.float64[:, ::1]
# (θ, constants) -> φ
COEFFICIENTS_SIGNATURE = types.UniTuple(_OUT, 1)(_IN, _IN)
# (θ, v, constants) -> the base, and the gradient in θ of base + v·φ
BASE_SIGNATURE = types.UniTuple(_OUT, 2)(_IN, _IN, _IN)


class Polynomial(NamedTuple):
    """The proxy, less its constant: g·h + ½ hᵀHh + Σ_k e_k² t_k, with h = φ − anchor.

    The cubic part is for indexed coefficients. It splits h into factors u = whitening·h and what
    is left of each group, e = h − loadings·u, and t_k = cubic_k e_k + coupling_k·u. Without indexed
    coefficients its arrays are empty.
    """

    anchor: np.ndarray
    gradient: np.ndarray
    starts: np.ndarray  # H, in compressed sparse rows
    neighbours: np.ndarray
    curvatures: np.ndarray
    damping: np.ndarray  # proposals see H − diag(damping)
    cubic: np.ndarray
    coupling: np.ndarray  # (factors, coefficients)
    taming: np.ndarray  # proposals see t / √(1 + taming t²), which has no false mode
    whitening: np.ndarray  # (factors, coefficients)
    loadings: np.ndarray  # (factors, coefficients)

    @classmethod
    def zero(cls, size: int) -> "Polynomial":
        """Return the proxy of no rows."""
        zeros, none, no_matrix = np.zeros(size), np.empty(0), np.empty((0, 0))
        hessian = np.zeros(size + 1, np.uint32), np.empty(0, np.uint32), none
        return cls(zeros, zeros, *hessian, zeros, none, no_matrix, none, no_matrix, no_matrix)


@structref.register
class _DensityType(types.StructRef):
    """Passing one reference to a kernel is far quicker than passing its many arrays."""


class Density(structref.StructRefProxy):
    """A handle on the compiled proxy posterior; see ``new_density``."""

    boxes: list  # compiled code has only their addresses
    n_direct: int  # the rows that one evaluation reads
    cost: float  # of one evaluation, on the meter
    power: float


_POLYNOMIAL, _ROWS = map(typeof, (Polynomial.zero(1), NO_ROWS))
_TRANSPORT, _PUSHED = map(typeof, (UNCHANGED, UNCHANGED.workspace(0)))
_FIELDS = {
    "coefficients": types.FunctionType(COEFFICIENTS_SIGNATURE),
    "base": types.FunctionType(BASE_SIGNATURE),
    "constants": _IN,
    "maps": types.intp,  # the address of a box with the transport and its workspace, or 0
    "kept": _MATRIX,  # by ``local_scales.place``; empty if there are no such scales
    "polynomial": _POLYNOMIAL,
    "anchor": _IN,
    "direct": types.intp[::1],  # the address of a box for each term that has direct rows
    "power": types.float64,
}
structref.define_boxing(_DensityType, Density)
_BOX, _MAPS = box_of(_ROWS), box_of(types.Tuple((_TRANSPORT, _PUSHED)))
DENSITY = _DensityType(list(_FIELDS.items()))

# The large parts are called through pointers, so a model compiles only those that it has.
_add_rows = linked(
    add_rows, types.float64(_ROWS, _IN, _IN, types.int64, types.int64, types.boolean)
)
_push_forward = linked(push_forward, _IN(_TRANSPORT, _IN, _PUSHED))
_pull_back = linked(pull_back, types.float64(_TRANSPORT, _PUSHED, _IN))


@jit
def placed(density: Density, w: np.ndarray) -> np.ndarray:
    """Do ``local_scales.place``, and return the rows that it keeps."""
    functions = Functions(density.coefficients, density.base, density.constants)
    local_scales.place(functions, at_address(_MAPS, density.maps).value[0].local, w, density.kept)
    return density.kept


@inner_jit
def _unplaced(density: Density, gradient: np.ndarray) -> float:
    functions = Functions(density.coefficients, density.base, density.constants)
    local = at_address(_MAPS, density.maps).value[0].local
    return local_scales.pull_back(functions, local, density.kept, gradient)


_place = linked(placed, _MATRIX(DENSITY, _IN))
_unplace = linked(_unplaced, types.float64(DENSITY, _IN))


@inner_jit
def _mapped(density: Density, w: np.ndarray) -> np.ndarray:
    transport, pushed = at_address(_MAPS, density.maps).value
    theta = _push_forward(0, (transport, w, pushed)) if len(transport.order) else w
    return _place(0, (density, theta))[1] if len(density.kept) else theta


@inner_jit
def _unmapped(density: Density, gradient: np.ndarray) -> float:
    """Take a gradient back through both maps, and return their log Jacobian."""
    transport, pushed = at_address(_MAPS, density.maps).value
    log_jacobian = _unplace(0, (density, gradient)) if len(density.kept) else 0.0
    if len(transport.order):
        log_jacobian += _pull_back(0, (transport, pushed, gradient))
    return log_jacobian


_map = linked(_mapped, _IN(DENSITY, _IN))
_unmap = linked(_unmapped, types.float64(DENSITY, _IN))


def new_density(
    functions: Sequence[Any],
    constants: np.ndarray,
    transport: Transport,
    d: int,
    polynomial: Polynomial,
    direct: Sequence[DirectRows],
    power: float,
) -> Density:
    """Return (base + direct rows + proxy) × power. ``functions`` give the coefficients and the base."""
    boxes = [_boxed(rows) for rows in direct if len(rows.counts)]
    addresses = np.array([address for _, address in boxes], np.intp)
    kept = np.full((4 * bool(len(transport.local.places)), d), np.nan)
    has_maps = len(transport.order) or len(kept)
    boxes.append(_boxed((transport, transport.workspace(d))) if has_maps else (None, 0))
    density = _new_density(*functions, constants, boxes[-1][1], kept, polynomial, addresses, power)
    density.boxes, density.n_direct = boxes, sum(len(rows.counts) for rows in direct)
    density.power = power
    return density


@jit
def _new_density(
    coefficients: Any,
    base: Any,
    constants: np.ndarray,
    maps: int,
    kept: np.ndarray,
    polynomial: Polynomial,
    direct: np.ndarray,
    power: float,
) -> Density:
    density = structref.new(DENSITY)
    density.coefficients, density.base, density.constants = coefficients, base, constants
    density.maps, density.kept, density.direct, density.power = maps, kept, direct, power
    # To reach the anchor through the polynomial would touch all the arrays in that.
    density.polynomial, density.anchor = polynomial, polynomial.anchor
    return density


@jit
def _boxed(value: Any) -> tuple[Box, int]:
    box = Box(value)
    return box, address_of(box)


@inline_jit
def direct_rows(density: Density, t: int) -> DirectRows:
    """Return the direct rows of one of the terms that have any."""
    return at_address(_BOX, density.direct[t]).value


@jit
def proxy_shape(density: Density) -> tuple[int, bool]:
    """Return the number of coefficients, and whether the proxy is other than 0."""
    p = density.polynomial
    return len(p.anchor), len(p.curvatures) > 0 or dot(p.gradient, p.gradient) > 0


@jit
def split_displacement(
    whitening: np.ndarray, loadings: np.ndarray, h: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Write h as loadings·u + e, and return u and e."""
    u, e = np.empty(len(whitening)), h.copy()
    for f in range(len(u)):
        u[f] = dot(whitening[f], h)
        add_scaled(e, -u[f], loadings[f])
    return u, e


@inner_jit
def _cubic(p: Polynomial, h: np.ndarray, gradient: np.ndarray) -> tuple[float, float]:
    """Return the cubic part and its tamed version, whose gradient is added."""
    u, e = split_displacement(p.whitening, p.loadings, h)
    t, tame, squares = np.zeros(len(e)), np.empty(len(e)), np.empty(len(e))
    by_t, by_e = np.empty(len(e)), np.empty(len(e))
    for f in range(len(u)):
        add_scaled(t, u[f], p.coupling[f])
    cubic, taming = p.cubic, p.taming
    for k in range(len(e)):
        t[k] += cubic[k] * e[k]
        squares[k] = e[k] * e[k]
    for k in range(len(e)):
        shrink = 1 / math.sqrt(1 + taming[k] * t[k] * t[k])
        tame[k], by_t[k] = t[k] * shrink, squares[k] * shrink * shrink * shrink
    for k in range(len(e)):
        by_e[k] = 2 * e[k] * tame[k] + cubic[k] * by_t[k]
    add_scaled(gradient, 1.0, by_e)
    for f in range(len(u)):
        add_scaled(gradient, dot(p.coupling[f], by_t) - dot(p.loadings[f], by_e), p.whitening[f])
    return dot(squares, t), dot(squares, tame)


_add_cubic = linked(_cubic, types.UniTuple(types.float64, 2)(_POLYNOMIAL, _IN, _IN))


@jit
def proxy(p: Polynomial, phi: np.ndarray, gradient: np.ndarray) -> tuple[float, float]:
    """Return the proxy, and the version that proposals see, whose gradient is written out."""
    h = phi.copy()
    add_scaled(h, -1.0, p.anchor)
    value = change = 0.0
    for k in range(len(h)):
        slope = dot_at(p.curvatures, p.neighbours, p.starts[k], p.starts[k + 1], h)
        value += h[k] * (p.gradient[k] + 0.5 * slope)
        change -= 0.5 * p.damping[k] * h[k] * h[k]
        gradient[k] = p.gradient[k] + slope - p.damping[k] * h[k]
    if len(p.cubic):
        cubic, tamed = _add_cubic(0, (p, h, gradient))
        return value + cubic, value + change + tamed
    return value, value + change


_proxy = linked(proxy, types.UniTuple(types.float64, 2)(_POLYNOMIAL, _IN, _IN))


@jit
def add_direct_part(
    density: Density, phi: np.ndarray, gradient: np.ndarray, part: int, parts: int, with_value: bool
) -> float:
    """Do ``add_rows`` for one of some equal parts of the direct rows."""
    value = 0.0
    for t in range(len(density.direct)):
        rows = direct_rows(density, t)
        n = len(rows.counts)
        value += _add_rows(
            0, (rows, phi, gradient, n * part // parts, n * (part + 1) // parts, with_value)
        )
    return value


@jit
def write_proxy(density: Density, phi: np.ndarray, gradient: np.ndarray) -> float:
    """Return the proxy as proposals see it, and write its gradient in φ."""
    return _proxy(0, (density.polynomial, phi, gradient))[1]


@inline_jit
def _in_model(density: Density, w: np.ndarray) -> np.ndarray:
    return _map(0, (density, w)) if density.maps else w


@jit
def in_model(density: Density, w: np.ndarray) -> np.ndarray:
    """Return the model's θ. Where the last gradient was taken, it is known already."""
    return _in_model(density, w).copy()


@jit
def coefficients_at(density: Density, theta: np.ndarray) -> np.ndarray:
    """Return φ(θ), or NaNs if the model's graph raised."""
    theta = _in_model(density, theta)
    computed = density.coefficients(theta, density.constants)[0]
    phi = np.empty(len(density.anchor))
    for k in range(len(phi)):
        phi[k] = computed[k] if len(computed) else math.nan
    return phi


@jit
def add_base(
    density: Density, theta: np.ndarray, phi_gradient: np.ndarray, gradient: np.ndarray
) -> float:
    """Return the base; write the gradient in θ of base + phi_gradient·φ, times the power."""
    theta = _in_model(density, theta)
    value, in_theta = density.base(theta, phi_gradient, density.constants)
    if len(value) == 0:  # the model's graph raised
        return -math.inf
    assign(gradient, in_theta)
    log_jacobian, power = _unmap(0, (density, gradient)) if density.maps else 0.0, density.power
    for k in range(len(gradient)):
        gradient[k] *= power
    return value[0] + log_jacobian


@inline_jit
def add_proxy_and_direct_rows(density: Density, phi: np.ndarray, gradient: np.ndarray) -> float:
    """Return all that proposals see of the rows, and write its gradient in φ."""
    value = _proxy(0, (density.polynomial, phi, gradient))[1]
    if len(density.direct):  # the casts keep numba from compiling a copy for these constants
        value += add_direct_part(density, phi, gradient, np.int64(0), np.int64(1), np.bool_(True))
    return value


@jit
def log_density(density: Density, theta: np.ndarray, gradient: np.ndarray) -> float:
    """Return the log density that proposals see, never NaN, and write its gradient."""
    phi = coefficients_at(density, theta)
    phi_gradient = np.empty(len(phi))
    value = add_proxy_and_direct_rows(density, phi, phi_gradient)
    value += add_base(density, theta, phi_gradient, gradient)
    return density.power * value if math.isfinite(value) else -math.inf


log_density_at = linked(log_density, types.float64(DENSITY, _IN, _IN))


@jit
def locate(density: Density, theta: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Return φ(θ) and both versions of the proxy there. No row is read."""
    phi = coefficients_at(density, theta)
    value, seen = _proxy(0, (density.polynomial, phi, np.empty(len(phi))))
    return phi, value, seen


@contextmanager
def quietly() -> Iterator[None]:
    """Let the density be 0 without a word, where it overflows or the model's graph raises.

    Behind a function pointer, numba cannot raise. It prints the error, and returns empty arrays.
    """

    def hook(raised: Any) -> None:
        if "numba" not in str(raised.object):
            outer(raised)

    outer, sys.unraisablehook = sys.unraisablehook, hook
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        if sys.unraisablehook is hook:  # or else another thread has put its own around it
            sys.unraisablehook = outer
