"""Run a row formula on many rows.

A formula is a short program of scalar operations. Each operation runs over a block of rows before
the next starts, so the loops are as tight as compiled code, yet no model waits for a compiler.
On intervals, the result holds every value that the formula takes on a box.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import register_jitable

from pymc_tall._jit import bare_jit, compiler, jit
from pymc_tall._linking import linked
from pymc_tall.formula.loops import MATRIX, apply_to_intervals, apply_to_numbers
from pymc_tall.formula.operations import Op
from pymc_tall.formula.ranges import hull, times

BLOCK = 256  # rows at a time: the registers stay in the cache


class Program(NamedTuple):
    """Instructions that work on numbered registers."""

    code: np.ndarray  # (instructions, 6): operation, target register, four source registers
    numbers: np.ndarray  # for each instruction: its constant, column or foreign key
    n_registers: int
    n_outputs: int
    n_once: int = 0  # so many first instructions give the same in every block of rows


# What stands behind Op.FOREIGN in this process, by key: a function, its inputs' count, its name.
FOREIGN_FUNCTIONS: dict[int, tuple[Callable[..., np.ndarray], int, str]] = {}


def _call_foreign(key: int, instruction: np.ndarray, registers: np.ndarray, size: int) -> None:
    function, n_inputs, _ = FOREIGN_FUNCTIONS[key]
    with np.errstate(all="ignore"):
        inputs = registers[instruction[2 : 2 + n_inputs], :size]
        registers[instruction[1], :size] = function(*inputs)


@compiler(_nrt=True)
def _foreign(key: int, instruction: np.ndarray, registers: np.ndarray, size: int) -> None:
    with numba.objmode():
        _call_foreign(key, instruction, registers, size)


_call_python = linked(_foreign, types.void(types.int64, types.int64[::1], MATRIX, types.int64))


@bare_jit
def _run_block(
    program: Program,
    r: np.ndarray,
    columns: np.ndarray,
    start: int,
    size: int,
    arguments: np.ndarray,
    outputs: np.ndarray,
    at: int,
    is_first: bool,
) -> None:
    """Run on ``size`` rows, from ``start`` in the columns and from ``at`` in the last two arrays."""
    code = program.code
    for k in range(0 if is_first else program.n_once, len(code)):
        op, to, a, number = code[k, 0], code[k, 1], code[k, 2], program.numbers[k]
        if op == Op.CONSTANT:
            for i in range(size):
                r[to, i] = number
        elif op == Op.COLUMN or op == Op.ARGUMENT:
            source = (
                columns[int(number), start:] if op == Op.COLUMN else arguments[int(number), at:]
            )
            for i in range(size):
                r[to, i] = source[i]
        elif op == Op.OUTPUT:
            target = outputs[int(number), at:]
            for i in range(size):
                target[i] = r[a, i]
        elif op == Op.FOREIGN:
            _call_python(0, (int(number), code[k], r, size))
        else:
            apply_to_numbers(op, (r, to, a, code[k, 3], code[k, 4], size))


PROGRAM = numba.typeof(Program(np.empty((0, 6), np.int64), np.empty(0), 0, 0))
run_block = linked(
    _run_block,
    types.void(
        PROGRAM,
        MATRIX,
        MATRIX,
        types.int64,
        types.int64,
        MATRIX,
        MATRIX,
        types.int64,
        types.boolean,
    ),
)


@jit
def run_into(
    program: Program, columns: np.ndarray, arguments: np.ndarray, outputs: np.ndarray
) -> np.ndarray:
    """Write the outputs of ``program``. All three arrays have one column for each row."""
    n_rows = columns.shape[1]
    r = np.empty((program.n_registers, min(n_rows, BLOCK)))
    for start in range(0, n_rows, BLOCK):
        size = min(BLOCK, n_rows - start)
        run_block(0, (program, r, columns, start, size, arguments, outputs, start, start == 0))
    return outputs


@register_jitable
def run(program: Program, columns: np.ndarray, arguments: np.ndarray) -> np.ndarray:
    """Return them in a new array."""
    return run_into(program, columns, arguments, np.empty((program.n_outputs, columns.shape[1])))


def packed(program: Program) -> np.ndarray:
    """Return a program as one vector: its sizes, and each instruction with its number."""
    lines = np.c_[program.code[:, :5], program.numbers]
    return np.r_[program.n_registers, program.n_outputs, lines.ravel()]


@jit
def run_once(program: np.ndarray, arguments: np.ndarray) -> np.ndarray:
    """Run a ``packed`` program on one row. The commonest operations are not worth a call."""
    r, outputs = np.empty((int(program[0]), 1)), np.empty(int(program[1]))
    for k in range(2, len(program), 6):
        op, to, a = int(program[k]), np.uint32(program[k + 1]), np.uint32(program[k + 2])
        b, number = np.uint32(program[k + 3]), program[k + 5]
        if op == Op.ADD or op == Op.SUB:
            r[to, 0] = r[a, 0] + (r[b, 0] if op == Op.ADD else -r[b, 0])
        elif op == Op.MUL or op == Op.CHAIN:
            r[to, 0] = r[a, 0] * r[b, 0] if op == Op.MUL else times(r[a, 0], r[b, 0])
        elif op == Op.DIV or op == Op.NEG:
            r[to, 0] = r[a, 0] / r[b, 0] if op == Op.DIV else -r[a, 0]
        elif op == Op.SWITCH:
            r[to, 0] = r[b, 0] if r[a, 0] != 0 else r[np.uint32(program[k + 4]), 0]
        elif op == Op.CONSTANT or op == Op.ARGUMENT:
            r[to, 0] = number if op == Op.CONSTANT else arguments[int(number)]
        elif op == Op.OUTPUT:
            outputs[int(number)] = r[a, 0]
        else:
            apply_to_numbers(op, (r, to, a, b, int(program[k + 4]), 1))
    return outputs


@jit
def run_intervals(
    program: Program, columns: np.ndarray, lows: np.ndarray, highs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper ends of the outputs, for arguments between lows and highs."""
    n_rows, code = columns.shape[1], program.code
    out_lo, out_hi = np.empty((program.n_outputs, n_rows)), np.empty((program.n_outputs, n_rows))
    shape = program.n_registers, min(n_rows, BLOCK)
    lo, hi = np.empty(shape), np.empty(shape)
    for start in range(0, n_rows, BLOCK):
        size = min(BLOCK, n_rows - start)
        for k in range(len(code)):
            op, to, a, number = code[k, 0], code[k, 1], code[k, 2], program.numbers[k]
            if op == Op.CONSTANT or op == Op.FOREIGN:
                for i in range(size):
                    lo[to, i], hi[to, i] = hull(number, number if op == Op.CONSTANT else math.nan)
            elif op == Op.COLUMN or op == Op.ARGUMENT:
                first = (columns if op == Op.COLUMN else lows)[int(number), start:]
                second = (columns if op == Op.COLUMN else highs)[int(number), start:]
                for i in range(size):
                    lo[to, i], hi[to, i] = hull(first[i], second[i])
            elif op == Op.OUTPUT:
                first, second = out_lo[int(number), start:], out_hi[int(number), start:]
                for i in range(size):
                    first[i], second[i] = lo[a, i], hi[a, i]
            else:
                apply_to_intervals(op, (lo, hi, to, a, code[k, 3], code[k, 4], size))
    return out_lo, out_hi
