"""Turn the table of operations into loops over a block of rows, on numbers and on intervals.

numba cannot look a function up in a table as it runs. So the table is written out as the source of
one function, with a branch and a loop for each operation.
"""

from collections.abc import Callable
from typing import Any

import numba

from pymc_tall._jit import BARE, SCALAR
from pymc_tall.formula.operations import Op
from pymc_tall.formula.ranges import hull

_PLAIN = """
    if op == {op}:
        for i in range(size):
            {results} = {call}
        return"""
_SLOW = """
    if op == {op}:
        for i in range(size):
            if i and {repeated}:
                {results} = {last_results}
            else:
                {results} = {call}
        return"""


def _compiled(function: Callable) -> Any:
    is_compiled = hasattr(function, "py_func")
    return function if is_compiled else numba.njit(error_model="numpy", **SCALAR)(function)


def _dispatcher(*registers: str) -> Any:
    """Return (op, *registers, to, a, b, c, size) → None, which fills register ``to``."""
    source, names = f"def apply(op, {', '.join(registers)}, to, a, b, c, size):", {"hull": hull}
    for op in Op:
        if (value := op.rules.value) is None:
            continue
        operands = "abc"[: op.n_inputs]
        inputs = [f"{r}[{x}, i]" for x in operands for r in registers]
        names[op.name] = _compiled(len(registers) == 2 and op.rules.interval or value)
        call = f"{op.name}({', '.join(inputs)})"
        if len(registers) == 2 and op.rules.interval is None:
            call = (
                f"hull({op.name}({', '.join(inputs[::2])}), {op.name}({', '.join(inputs[1::2])}))"
            )
        results = ", ".join(f"{r}[to, i]" for r in registers)
        branch = _SLOW if op.rules.slow else _PLAIN
        source += branch.format(
            op=int(op),
            repeated=" and ".join(f"{x} == {x[:-1]} - 1]" for x in inputs),
            results=results,
            last_results=results.replace("i]", "i - 1]"),
            call=call,
        )
    exec(source + "\n    raise NotImplementedError('an unknown operation')", names)
    return numba.njit(error_model="numpy", **BARE)(names["apply"])


apply_to_numbers, apply_to_intervals = _dispatcher("r"), _dispatcher("lo", "hi")
