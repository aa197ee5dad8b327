"""Row-free formulas as one operation of the base, which our own interpreter runs.

A marginal's coefficients take hundreds of scalar operations, and PyTensor would compile each.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.assemble import assemble
from pymc_tall.formula.derivatives import gradient
from pymc_tall.formula.program import Program, run
from pymc_tall.formula.taylor import argument


class Interpreted(Op):
    """Runs the first of its programs on a vector. The next is its pullback.

    The program is an input too, so that all share their compiled code.
    """

    def __init__(self, *programs: Program) -> None:
        self.programs = programs

    def on(self, x: Variable) -> Variable:
        """Apply it."""
        code, numbers, *sizes, _ = self.programs[0]
        return self(x, *map(pt.constant, (code, numbers, np.array(sizes))))  # type: ignore[return-value]

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(
            self, inputs, [pt.tensor(dtype="float64", shape=(self.programs[0].n_outputs,))]
        )

    def perform(self, node: Apply, inputs: Sequence, outputs: Any) -> None:
        outputs[0][0] = _interpret(*inputs)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[k == 0] for k in range(len(node.inputs))]

    def pullback(self, inputs: Sequence, outputs: Sequence, weights: Sequence) -> list:
        of_x = Interpreted(*self.programs[1:]).on(pt.concatenate([inputs[0], weights[0]]))
        return [of_x, *(DisconnectedType()() for _ in inputs[1:])]

    L_op = pullback  # its name in PyTensor 2


def _interpret(x: np.ndarray, code: np.ndarray, numbers: np.ndarray, sizes: np.ndarray) -> Any:
    program = Program(code.copy(), numbers.copy(), sizes[0], sizes[1], 0)
    return run(program, np.empty((0, 1)), x.copy().reshape(-1, 1)).ravel()


@register_funcify_and_cache_key(Interpreted)
def _compiled(op: Interpreted, **_: Any) -> tuple[Any, str]:
    return numba_njit(_interpret), run.py_func.__qualname__  # which holds a hash of its source


def interpreted(outputs: Sequence[ex.Expr]) -> Variable:
    """Return the vector of some row-free expressions."""
    by_variable: dict[Variable, list[ex.Expr]] = {}
    for leaf in (e for e in ex.walk(outputs) if e.op == ex.COEFFICIENT):
        by_variable.setdefault(leaf.payload[0], []).append(leaf)
    inputs = [v.ravel()[np.array([e.payload[1] for e in own])] for v, own in by_variable.items()]
    xs = {e: argument(k) for k, e in enumerate(e for own in by_variable.values() for e in own)}
    ys = ex.substitute(outputs, xs)
    weighted = ex.total([argument(len(xs) + k) @ y for k, y in enumerate(ys)])
    programs = assemble(ys), assemble(gradient(weighted, list(xs.values())))
    return Interpreted(*programs).on(pt.concatenate([x.astype("float64") for x in inputs]))
