"""Turn the table of operations into loops over a block of rows, on numbers and on intervals.

Each operation's loop is written out as source, and compiled when a formula first needs it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
from numba import types

from pymc_tall._jit import SCALAR, bare_jit
from pymc_tall._linking import table
from pymc_tall.formula.operations import Op
from pymc_tall.formula.ranges import hull

MATRIX = types.float64[:, ::1]
_PLAIN = """
def {name}({registers}, to, a, b, c, size):
    for i in range(size):
        {results} = {call}"""
_SLOW = """
def {name}({registers}, to, a, b, c, size):
    changes = 0
    for i in range(1, size):
        changes += not ({repeated})
    if 4 * changes > size:  # then SIMD lanes gain more than copies would
        for i in range(size):
            {results} = {call}
        return
    for i in range(size):
        if i and {repeated}:
            {results} = {last_results}
        else:
            {results} = {call}"""


def _compiled(function: Callable) -> Any:
    is_compiled = hasattr(function, "py_func")
    return function if is_compiled else numba.njit(error_model="numpy", **SCALAR)(function)


def loop(registers: tuple[str, ...], number: int) -> Any:
    """Return (*registers, to, a, b, c, size) → None, which fills register ``to``."""
    op, on_intervals = Op(number), len(registers) == 2
    inputs = [f"{r}[{x}, i]" for x in "abc"[: op.n_inputs] for r in registers]
    call, name = f"f({', '.join(inputs)})", f"{op.name.lower()}_on_{'_'.join(registers)}"
    if on_intervals and op.rules.interval is None:
        call = f"hull(f({', '.join(inputs[::2])}), f({', '.join(inputs[1::2])}))"
    results = ", ".join(f"{r}[to, i]" for r in registers)
    source = (_SLOW if op.rules.slow else _PLAIN).format(
        name=name,
        registers=", ".join(registers),
        repeated=" & ".join(f"({x} == {x[:-1]} - 1])" for x in inputs),
        results=results,
        last_results=results.replace("i]", "i - 1]"),
        call=call,
    )
    function: Any = on_intervals and op.rules.interval or op.rules.value
    names = {"__name__": __name__, "hull": hull, "f": _compiled(function)}
    exec(source, names)
    # numba caches only a function whose source it can find, so the loop passes for this one.
    here, made = loop.__code__, names[name]
    made.__code__ = made.__code__.replace(co_filename=__file__, co_firstlineno=here.co_firstlineno)
    return bare_jit(made)


def _loops(*registers: str) -> Any:
    signature = types.void(*[MATRIX] * len(registers), *[types.int64] * 5)
    return table(
        f"loops_on_{'_'.join(registers)}", signature, max(Op) + 1, partial(loop, registers)
    )


apply_to_numbers, apply_to_intervals = _loops("r"), _loops("lo", "hi")
