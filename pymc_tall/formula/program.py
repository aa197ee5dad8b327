"""Run a row formula on many rows.

A formula is a short program of scalar operations. Each operation runs over a block of rows before
the next starts, so the loops are as tight as compiled code, yet no model waits for a compiler.
``intervals.py`` runs the same programs on intervals.
"""

import math
from collections.abc import Callable
from enum import IntEnum, auto
from typing import NamedTuple

import numba
import numpy as np

from pymc_tall._jit import compiler, inner_jit, jit
from pymc_tall.formula import vector
from pymc_tall.formula.special import erfcx, polygamma

BLOCK = 256  # rows at a time: the registers stay in the cache


class Op(IntEnum):
    """The scalar operations. Truth values are 0 and 1."""

    CONSTANT = auto()
    COLUMN = auto()  # read the row's data
    ARGUMENT = auto()  # read a predictor, or another number that the caller supplies
    OUTPUT = auto()
    ADD = auto()
    SUB = auto()
    MUL = auto()
    CHAIN = auto()  # a product in the chain rule: 0 × anything is 0, even infinity
    DIV = auto()
    NEG = auto()
    SQUARE = auto()
    ABS = auto()  # for sizes in bounds; a model's abs becomes a SWITCH, so that its kink is seen
    SWITCH = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    POW = auto()
    LOGADDEXP = auto()
    FOREIGN = auto()  # computed by NumPy or SciPy; it has no interval rule
    # From here on, functions of one variable.
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    LOG1MEXP = auto()
    SQRT = auto()
    SIGMOID = auto()
    SOFTPLUS = auto()
    ERFC = auto()
    ERFCX = auto()
    LGAMMA = auto()
    POLYGAMMA = auto()
    SIN = auto()
    ARCTAN = auto()
    FLOOR = auto()
    IS_NAN = auto()
    IS_INF = auto()


class Program(NamedTuple):
    """Instructions that work on numbered registers."""

    code: np.ndarray  # (instructions, 6): operation, target register, four source registers
    numbers: np.ndarray  # for each instruction: its constant, column, order or foreign key
    n_registers: int
    n_outputs: int


# The functions behind Op.FOREIGN in this process, by key.
FOREIGN_FUNCTIONS: dict[int, tuple[Callable[..., np.ndarray], int]] = {}


def _call_foreign(key: int, instruction: np.ndarray, registers: np.ndarray, size: int) -> None:
    function, n_inputs = FOREIGN_FUNCTIONS[key]
    with np.errstate(all="ignore"):
        inputs = registers[instruction[2 : 2 + n_inputs], :size]
        registers[instruction[1], :size] = function(*inputs)


@compiler()
def _foreign(key: int, instruction: np.ndarray, registers: np.ndarray, size: int) -> None:
    with numba.objmode():
        _call_foreign(key, instruction, registers, size)


@inner_jit
def _slow_unary(op: int, x: float, number: float) -> float:
    if op == Op.EXPM1:
        return math.expm1(x)
    if op == Op.LOG1MEXP:
        return math.log1p(-math.exp(x)) if x < -0.7 else math.log(-math.expm1(x))
    if op == Op.SQRT:
        return math.sqrt(x)
    if op == Op.ERFC:
        return math.erfc(x)
    if op == Op.ERFCX:
        return erfcx(x)
    if op == Op.LGAMMA:
        return math.lgamma(x)
    if op == Op.POLYGAMMA:
        return polygamma(int(number), x)
    if op == Op.SIN:
        return math.sin(x)
    if op == Op.ARCTAN:
        return math.atan(x)
    if op == Op.FLOOR:
        return np.floor(x)
    if op == Op.IS_NAN:
        return 1.0 if math.isnan(x) else 0.0
    if op == Op.IS_INF:
        return 1.0 if math.isinf(x) else 0.0
    raise NotImplementedError("an operation has no value")


@inner_jit
def unary(op: int, number: float, x: np.ndarray, out: np.ndarray, scratch: np.ndarray) -> None:
    """Apply a function of one variable to the first ``len(out)`` entries of x."""
    if op == Op.EXP:
        vector.exp(x, out)
    elif op == Op.SIGMOID:
        vector.sigmoid(x, out, scratch[0])
    elif op == Op.SOFTPLUS:
        vector.softplus(x, out, scratch[0], scratch[1])
    elif op == Op.LOG:
        vector.log(x, out)
    elif op == Op.LOG1P:
        vector.log1p(x, out, scratch[0])
    else:
        for i in range(len(out)):  # gammaln(nu) is computed once, not for each row
            out[i] = out[i - 1] if i and x[i] == x[i - 1] else _slow_unary(op, x[i], number)


@inner_jit
def logaddexp(x: float, y: float) -> float:
    """Return log(exp(x) + exp(y))."""
    if x == y:  # covers two infinities
        return x + math.log(2.0)
    return (x if x > y else y) + math.log1p(math.exp(-abs(x - y)))


@jit
def run(program: Program, columns: np.ndarray, arguments: np.ndarray) -> np.ndarray:
    """Return the outputs of ``program``. All three arrays have one column for each row."""
    n_rows = columns.shape[1]
    outputs = np.empty((program.n_outputs, n_rows))
    r = np.empty((program.n_registers + 2, min(n_rows, BLOCK)))  # the last two are scratch
    code = program.code
    for start in range(0, n_rows, BLOCK):
        size = min(BLOCK, n_rows - start)
        for k in range(len(code)):
            op, to, a, b, c = code[k, 0], code[k, 1], code[k, 2], code[k, 3], code[k, 4]
            number = program.numbers[k]
            if op >= Op.EXP:
                unary(op, number, r[a], r[to, :size], r[-2:])
            elif op == Op.CONSTANT:
                for i in range(size):
                    r[to, i] = number
            elif op == Op.COLUMN or op == Op.ARGUMENT:
                source = (columns if op == Op.COLUMN else arguments)[int(number), start:]
                for i in range(size):
                    r[to, i] = source[i]
            elif op == Op.OUTPUT:
                target = outputs[int(number), start:]
                for i in range(size):
                    target[i] = r[a, i]
            elif op == Op.ADD:
                for i in range(size):
                    r[to, i] = r[a, i] + r[b, i]
            elif op == Op.SUB:
                for i in range(size):
                    r[to, i] = r[a, i] - r[b, i]
            elif op == Op.MUL or op == Op.SQUARE:
                for i in range(size):
                    r[to, i] = r[a, i] * r[b, i]
            elif op == Op.CHAIN:
                for i in range(size):
                    x, y = r[a, i], r[b, i]
                    r[to, i] = 0.0 if (x == 0) | (y == 0) else x * y
            elif op == Op.DIV:
                for i in range(size):
                    r[to, i] = r[a, i] / r[b, i]
            elif op == Op.NEG:
                for i in range(size):
                    r[to, i] = -r[a, i]
            elif op == Op.ABS:
                for i in range(size):
                    r[to, i] = abs(r[a, i])
            elif op == Op.SWITCH:
                for i in range(size):
                    x, y = r[b, i], r[c, i]
                    r[to, i] = x if r[a, i] != 0 else y
            elif op == Op.LESS:
                for i in range(size):
                    r[to, i] = r[a, i] < r[b, i]
            elif op == Op.LESS_EQUAL:
                for i in range(size):
                    r[to, i] = r[a, i] <= r[b, i]
            elif op == Op.EQUAL:
                for i in range(size):
                    r[to, i] = r[a, i] == r[b, i]
            elif op == Op.POW:
                for i in range(size):
                    r[to, i] = r[a, i] ** r[b, i]
            elif op == Op.LOGADDEXP:
                for i in range(size):
                    r[to, i] = logaddexp(r[a, i], r[b, i])
            elif op == Op.FOREIGN:
                _foreign(int(number), code[k], r, size)
            else:
                raise NotImplementedError("an operation has no value")
    return outputs
