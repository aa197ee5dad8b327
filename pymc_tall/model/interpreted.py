"""Row-free formulas as one operation of the base, which our own interpreter runs.

PyTensor takes about 50 ms to compile an operation, however few its entries, and a prior on a
covariance matrix or a marginal's coefficients have hundreds.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable

from pymc_tall._jit import assign, pointed_jit
from pymc_tall._linking import Pointer
from pymc_tall.formula import expressions as ex
from pymc_tall.formula.assemble import assemble
from pymc_tall.formula.derivatives import gradient
from pymc_tall.formula.operations import Op
from pymc_tall.formula.program import Program, packed, run_once
from pymc_tall.formula.taylor import argument
from pymc_tall.kernels.density import BASE_SIGNATURE, COEFFICIENTS_SIGNATURE


class Interpreted(pytensor.graph.op.Op):
    """Runs the first of its programs on a vector. The next is its pullback.

    The programs are inputs too, so that all share their compiled code.
    """

    def __init__(self, *programs: Program) -> None:
        self.programs = programs

    def make_node(self, *inputs: Variable) -> Apply:
        output = pt.tensor(dtype="float64", shape=(self.programs[0].n_outputs,))
        return Apply(self, inputs, [output])

    def perform(self, node: Apply, inputs: Sequence, outputs: Any) -> None:
        outputs[0][0] = _interpret(*inputs)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[k == 0] for k in range(len(node.inputs))]

    def pullback(self, inputs: Sequence, outputs: Sequence, weights: Sequence) -> list:
        x, _, back = inputs
        of_x = Interpreted(*self.programs[1:])(pt.concatenate([x, weights[0]]), back, back)
        return [of_x, DisconnectedType()(), DisconnectedType()()]

    L_op = pullback  # its name in PyTensor 2


def _interpret(x: np.ndarray, program: np.ndarray, unused: np.ndarray) -> np.ndarray:
    return run_once(np.ascontiguousarray(program), x.copy())


@cache
def teach_numba() -> None:
    """Load PyTensor's numba backend, which takes a while, and tell it of our operation."""
    from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

    key = run_once.py_func.__qualname__  # which holds a hash of its source
    register_funcify_and_cache_key(Interpreted)(lambda op, **_: (numba_njit(_interpret), key))


def interpreted(
    outputs: Sequence[ex.Expr],
    leaves: Sequence[ex.Expr],
    values: Variable,
    lift: Callable[[np.ndarray], Variable] = pt.constant,
    has_pullback: bool = True,
) -> Variable:
    """Return the vector of some expressions, given that of their leaves."""
    xs = {leaf: argument(k) for k, leaf in enumerate(leaves)}
    programs = [assemble(ys := ex.substitute(outputs, xs))]
    if has_pullback:
        weighted = ex.total([argument(len(xs) + k) @ y for k, y in enumerate(ys)])
        programs.append(assemble(gradient(weighted, list(xs.values()))))
    inputs = [lift(packed(program)) for program in programs]
    return Interpreted(*programs)(values, inputs[0], inputs[-1])  # type: ignore[return-value]


def whole_base(base: ex.Expr, phi: Sequence[ex.Expr], d: int) -> tuple[tuple, np.ndarray]:
    """Return the functions and constants of a ``Density``, where PyTensor has nothing to compile."""
    v_dot_phi = ex.total([argument(d + k) @ y for k, y in enumerate(phi)])
    slopes = gradient(Op.ADD(base, v_dot_phi), [argument(j) for j in range(d)])
    first, second = packed(assemble(phi)), packed(assemble([base, *slopes]))
    return (_Kernel(0), _Kernel(1)), np.r_[1 + len(first), first, second]


@pointed_jit
def _coefficients(theta: np.ndarray, constants: np.ndarray) -> tuple[np.ndarray]:
    return (run_once(constants[1 : int(constants[0])], theta),)


@pointed_jit
def _base(theta: np.ndarray, v: np.ndarray, constants: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    arguments = np.empty(len(theta) + len(v))
    assign(arguments[: len(theta)], theta)
    assign(arguments[len(theta) :], v)
    outputs = run_once(constants[int(constants[0]) :], arguments)
    return outputs[:1], outputs[1:]


class _Kernel(Pointer):
    """One of those two, by its number."""

    def __init__(self, number: int) -> None:
        signature = (COEFFICIENTS_SIGNATURE, BASE_SIGNATURE)[number]
        super().__init__((_coefficients, _base)[number], signature, (number,))
