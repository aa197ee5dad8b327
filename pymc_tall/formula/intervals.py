"""Run a row formula on intervals: the result holds every value that the formula takes on a box.

An interval that may hold an undefined value is (-inf, inf). Ends are not rounded outwards; the
tolerance with which residuals are checked against their bounds covers rounding.
"""

import math

import numpy as np

from pymc_tall._jit import inner_jit, jit
from pymc_tall.formula.program import BLOCK, Op, Program, logaddexp, unary

_LGAMMA_ARGMIN = 1.4616321449683623
_MONOTONE = (
    Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.LOG1MEXP, Op.SQRT, Op.SIGMOID, Op.SOFTPLUS, Op.ERFC,
    Op.ERFCX, Op.POLYGAMMA, Op.ARCTAN, Op.FLOOR,
)  # fmt: skip
Interval = tuple[float, float]


@inner_jit
def _hull(x: float, y: float) -> Interval:
    if x <= y:
        return x, y
    return (y, x) if y < x else (-math.inf, math.inf)


@inner_jit
def _product(x: float, y: float) -> float:
    return 0.0 if (x == 0) | (y == 0) else x * y


@inner_jit
def _multiply(a: float, b: float, c: float, d: float) -> Interval:
    ac, ad, bc, bd = _product(a, c), _product(a, d), _product(b, c), _product(b, d)
    return min(min(ac, ad), min(bc, bd)), max(max(ac, ad), max(bc, bd))


@inner_jit
def _unary(op: int, low: float, high: float, x: float, y: float) -> Interval:
    """Return the range of a function on [low, high], given its values x and y at the ends."""
    if low == high:
        return _hull(x, x)
    if op == Op.IS_NAN or op == Op.IS_INF:
        return 0.0, 0.0 if math.isfinite(high - low) else 1.0
    if op == Op.LGAMMA and low <= 0:
        return -math.inf, math.inf
    x, y = _hull(x, y)
    if op == Op.LGAMMA:
        x = math.lgamma(_LGAMMA_ARGMIN) if low < _LGAMMA_ARGMIN < high else x
    elif op == Op.SIN:
        first, last = low / (2 * math.pi), high / (2 * math.pi)
        if np.floor(last - 0.25) >= first - 0.25:
            y = 1.0
        if np.floor(last - 0.75) >= first - 0.75:
            x = -1.0
    else:
        raise NotImplementedError("an operation has no interval rule")
    return x, y


@inner_jit
def _binary(op: int, a: float, b: float, c: float, d: float) -> Interval:
    """Combine [a, b] and [c, d]."""
    if op == Op.LESS:
        return 1.0 * (b < c), 1.0 * (a < d)
    if op == Op.LESS_EQUAL:
        return 1.0 * (b <= c), 1.0 * (a <= d)
    if op == Op.EQUAL:
        return 1.0 * (a == b and c == d and a == c), 1.0 * (a <= d and c <= b)
    if op == Op.LOGADDEXP:
        return logaddexp(a, c), logaddexp(b, d)
    if op != Op.POW and op != Op.FOREIGN:
        raise NotImplementedError("an operation has no interval rule")
    if op == Op.POW and (a >= 0 or (c == d and b <= 0)):
        (w, x), (y, z) = _hull(a**c, a**d), _hull(b**c, b**d)
        return min(w, y), max(x, z)
    return -math.inf, math.inf


@jit
def run_intervals(
    program: Program, columns: np.ndarray, lows: np.ndarray, highs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper ends of the outputs, for arguments between lows and highs."""
    n_rows = columns.shape[1]
    out_lo, out_hi = np.empty((program.n_outputs, n_rows)), np.empty((program.n_outputs, n_rows))
    shape = program.n_registers + 2, min(n_rows, BLOCK)
    lo, hi = np.empty(shape), np.empty(shape)
    code = program.code
    for start in range(0, n_rows, BLOCK):
        size = min(BLOCK, n_rows - start)
        for k in range(len(code)):
            op, to, a, b, c = code[k, 0], code[k, 1], code[k, 2], code[k, 3], code[k, 4]
            number = program.numbers[k]
            if op >= Op.EXP:
                unary(op, number, lo[a], lo[to, :size], lo[-2:])
                unary(op, number, hi[a], hi[to, :size], lo[-2:])
                if op in _MONOTONE:
                    for i in range(size):
                        lo[to, i], hi[to, i] = _hull(lo[to, i], hi[to, i])
                else:
                    for i in range(size):
                        lo[to, i], hi[to, i] = _unary(op, lo[a, i], hi[a, i], lo[to, i], hi[to, i])
            elif op == Op.CONSTANT:
                for i in range(size):
                    lo[to, i], hi[to, i] = _hull(number, number)
            elif op == Op.COLUMN or op == Op.ARGUMENT:
                first = (columns if op == Op.COLUMN else lows)[int(number), start:]
                second = (columns if op == Op.COLUMN else highs)[int(number), start:]
                for i in range(size):
                    lo[to, i], hi[to, i] = _hull(first[i], second[i])
            elif op == Op.OUTPUT:
                first, second = out_lo[int(number), start:], out_hi[int(number), start:]
                for i in range(size):
                    first[i], second[i] = lo[a, i], hi[a, i]
            elif op == Op.ADD:
                for i in range(size):
                    lo[to, i], hi[to, i] = _hull(lo[a, i] + lo[b, i], hi[a, i] + hi[b, i])
            elif op == Op.SUB:
                for i in range(size):
                    lo[to, i], hi[to, i] = _hull(lo[a, i] - hi[b, i], hi[a, i] - lo[b, i])
            elif op == Op.MUL or op == Op.CHAIN:
                for i in range(size):
                    lo[to, i], hi[to, i] = _multiply(lo[a, i], hi[a, i], lo[b, i], hi[b, i])
            elif op == Op.DIV:
                for i in range(size):
                    x, y = 1 / hi[b, i], 1 / lo[b, i]
                    if (lo[b, i] <= 0) & (hi[b, i] >= 0):
                        x, y = -math.inf, math.inf
                    lo[to, i], hi[to, i] = _multiply(lo[a, i], hi[a, i], x, y)
            elif op == Op.NEG:
                for i in range(size):
                    lo[to, i], hi[to, i] = -hi[a, i], -lo[a, i]
            elif op == Op.ABS or op == Op.SQUARE:
                for i in range(size):
                    x, y = max(max(lo[a, i], -hi[a, i]), 0.0), max(-lo[a, i], hi[a, i])
                    lo[to, i], hi[to, i] = (x, y) if op == Op.ABS else (x * x, y * y)
            elif op == Op.SWITCH:
                for i in range(size):
                    true, false = (lo[a, i] > 0) | (hi[a, i] < 0), lo[a, i] == hi[a, i]
                    x, y = lo[b, i], hi[b, i]
                    if not true:  # a condition that can go either way takes in both branches
                        x = lo[c, i] if false else min(x, lo[c, i])
                        y = hi[c, i] if false else max(y, hi[c, i])
                    lo[to, i], hi[to, i] = x, y
            else:
                for i in range(size):
                    lo[to, i], hi[to, i] = _binary(op, lo[a, i], hi[a, i], lo[b, i], hi[b, i])
    return out_lo, out_hi
