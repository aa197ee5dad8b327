"""Scalar expressions: what one row computes, with no axes left.

Equal expressions are one object, so work that they share is done once. The constructors simplify as
they build, mostly to keep logarithms of tiny probabilities finite.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from threading import RLock
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from pymc_tall.formula.operations import TINY, Op

# Leaves that exist only until the cut has turned them into columns and predictors.
DATA = "data"  # payload: (source, column)
COEFFICIENT = "coefficient"  # payload: (variable, flat position)
LOOKUP = "lookup"  # payload: variable; its argument is the flat position, which is data

# Constants are combined at once where that lets other simplifications see them.
_FOLDS: dict[Any, Callable] = {
    Op.ADD: np.add, Op.SUB: np.subtract, Op.MUL: np.multiply, Op.DIV: np.divide,
    Op.NEG: np.negative, Op.SQUARE: np.square, Op.ABS: np.abs, Op.EXP: np.exp, Op.LOG: np.log,
    Op.LESS: np.less, Op.LESS_EQUAL: np.less_equal, Op.EQUAL: np.equal,
    Op.FLOOR: np.floor, Op.IS_NAN: np.isnan, Op.IS_INF: np.isinf,
}  # fmt: skip


class Expr:
    """An operation on other expressions. Build one with ``make`` or the functions below."""

    __slots__ = ("op", "args", "payload", "by_row", "by_parameter", "low", "high", "__weakref__")

    def __init__(self, op: Op | str, args: tuple["Expr", ...], payload: Any) -> None:
        self.op, self.args, self.payload = op, args, payload
        self.by_row: bool = op in (DATA, Op.COLUMN, Op.ARGUMENT) or any(a.by_row for a in args)
        self.by_parameter: bool = op in (COEFFICIENT, LOOKUP, Op.ARGUMENT) or any(
            a.by_parameter for a in args
        )
        self.low, self.high = _range(op, args, payload)

    def __reduce__(self) -> tuple:
        return _intern, (self.op, self.args, self.payload)

    def __add__(self, other: "Expr | float") -> "Expr":
        return add(self, _wrap(other))

    def __sub__(self, other: "Expr | float") -> "Expr":
        return subtract(self, _wrap(other))

    def __rsub__(self, other: float) -> "Expr":
        return subtract(constant(other), self)

    def __mul__(self, other: "Expr | float") -> "Expr":
        return multiply(self, _wrap(other))

    def __truediv__(self, other: "Expr | float") -> "Expr":
        return divide(self, _wrap(other))

    def __rtruediv__(self, other: float) -> "Expr":
        return divide(constant(other), self)

    def __neg__(self) -> "Expr":
        return self.args[0] if self.op == Op.NEG else make(Op.NEG, self)

    def __matmul__(self, other: "Expr") -> "Expr":
        return chain(self, other)

    def __pow__(self, other: "Expr | float") -> "Expr":
        return power(self, _wrap(other))

    __radd__, __rmul__ = __add__, __mul__

    # The table of operations builds derivatives through these, as it cannot import this file.
    def apply(self, op: Op, *rest: "Expr") -> "Expr":
        return make(op, self, *rest)

    def constant(self, value: float) -> "Expr":
        return constant(value)

    def pick(self, a: "Expr", b: "Expr") -> "Expr":
        return switch(self, a, b)

    def log(self) -> "Expr":
        return log(self)

    def complement(self) -> "Expr":
        """Return 1 − x as written. Simplified, that of a sigmoid would cost another exp."""
        return make(Op.SUB, ONE, self)


def _range(op: Op | str, args: tuple[Expr, ...], payload: Any) -> tuple[float, float]:
    """What is known of a value for all data and parameters. It settles checks such as σ > 0."""
    if op == Op.CONSTANT:
        return payload, payload
    if op == Op.SWITCH:
        return min(args[1].low, args[2].low), max(args[1].high, args[2].high)
    if op == Op.ADD and args[0].low >= 0 and args[1].low >= 0:
        return args[0].low + args[1].low, args[0].high + args[1].high
    if op in (Op.MUL, Op.DIV, Op.SQRT, Op.SQUARE) and all(a.low > 0 for a in args):
        if op == Op.DIV:
            return TINY, args[0].high / args[1].low if args[1].low > TINY else math.inf
        return TINY, args[0].high * args[1].high if op == Op.MUL else math.inf
    if op == Op.SUB and args[0] in walk(args[1:], stop=lambda e: e.op != Op.LOGADDEXP):
        return -math.inf, 0  # the logarithm of a share of a sum
    if op == Op.EXP and args[0].high <= 0:
        return TINY, 1
    return op.rules.limits if isinstance(op, Op) else (-math.inf, math.inf)


_KNOWN: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()
_INTERNING = RLock()  # a Dask worker unpickles formulas in several threads


def _intern(op: Op | str, args: tuple[Expr, ...], payload: Any) -> Expr:
    key = (op, *map(id, args), repr(payload) if op == Op.CONSTANT else payload)
    with _INTERNING:
        found = _KNOWN.get(key)
        if found is None:
            found = _KNOWN[key] = Expr(op, args, payload)
    return found


def constant(value: Any) -> Expr:
    """Return the expression for a number."""
    return _intern(Op.CONSTANT, (), float(value) + 0.0)


def make(op: Op | str, *args: Expr, payload: Any = None) -> Expr:
    """Return ``op(*args)``, with no simplification beyond arithmetic on constants."""
    if op in _FOLDS and all(a.op == Op.CONSTANT for a in args):
        with np.errstate(all="ignore"):
            return constant(_FOLDS[op](*(a.payload for a in args)))
    return _intern(op, args, payload)


def _wrap(value: Expr | float) -> Expr:
    return value if isinstance(value, Expr) else constant(value)


ZERO, HALF, ONE, MINUS_INFINITY = map(constant, (0, 0.5, 1, -math.inf))


def add(a: Expr, b: Expr) -> Expr:
    """Return a + b."""
    if a is ZERO or b is ZERO:
        return b if a is ZERO else a
    for x, y in (a, b), (b, a):
        if x is ONE and y.op == Op.SUB and y.args[1] is ONE:  # as in 1 + erf, which may be tiny
            return y.args[0]
    (first, x), (second, y) = _mask(a), _mask(b)
    if first is second is ZERO:
        return make(Op.ADD, a, b)
    return switch(
        switch(first, ONE, second) if first is not second else first, MINUS_INFINITY, x + y
    )


def _mask(a: Expr) -> tuple[Expr, Expr]:
    """If data alone makes ``a`` −inf in some rows, return which, and its value in the others.

    Sums move such masks outwards, so that what is under them stays linear and finite.
    """
    if a.op == Op.SWITCH and a.by_parameter and not a.args[0].by_parameter:
        condition, yes, no = a.args
        if yes is MINUS_INFINITY:
            return condition, no
        if no is MINUS_INFINITY:
            return compare(Op.EQUAL, condition, ZERO), yes
    return ZERO, a


def total(parts: Sequence[Expr]) -> Expr:
    """Return the sum, as a balanced tree so that it stays shallow."""
    if len(parts) < 3:
        return reduce(add, parts, ZERO)
    return total(parts[: len(parts) // 2]) + total(parts[len(parts) // 2 :])


def subtract(a: Expr, b: Expr) -> Expr:
    """Return a − b. One minus a probability is computed without cancellation."""
    if a is ZERO or b is ZERO:
        return a if b is ZERO else -b
    if a is ONE and b.op == Op.SIGMOID:
        return make(Op.SIGMOID, -b.args[0])
    if a is ONE and b.op == Op.MUL and b.args[0] is HALF and b.args[1].op == Op.ERFC:
        return HALF * make(Op.ERFC, -b.args[1].args[0])
    if a is ONE and b.op == Op.SUB and b.args[0].op == Op.ERFC and b.args[1] is ONE:  # 1 − erf
        return make(Op.ERFC, -b.args[0].args[0])
    if a is ONE and b.op == Op.DIV and b.args[1].op == Op.ADD and b.args[0] in b.args[1].args:
        x, y = b.args[1].args  # 1 − x / (x + y) = y / (x + y)
        return (y if b.args[0] is x else x) / b.args[1]
    return make(Op.SUB, a, b)


def multiply(a: Expr, b: Expr) -> Expr:
    """Return a × b."""
    if b.op == Op.CONSTANT:
        a, b = b, a
    if a is ZERO and b.low >= 0 and b.high <= 1:  # elsewhere, b may be infinite or NaN
        return ZERO
    return b if a is ONE else a if b is ONE else make(Op.MUL, a, b)


def divide(a: Expr, b: Expr) -> Expr:
    """Return a / b. Positive factors cancel, which intervals could not see for themselves."""
    if b.op == Op.DIV and a.op == Op.MUL and b.args[0] is a.args[0] and b.low > 0:
        ratio = a.args[1]  # x (y / s) / (x / s) = y: a mean, taken to a probability and back
        if ratio.op == Op.DIV and ratio.args[1] is b.args[1]:
            return ratio.args[0]
    if b.op == Op.DIV and b.args[0] is ONE:  # a rate, taken to a scale and back
        return a * b.args[1]
    if a.op == Op.EXP and b.op == Op.ADD:  # a sigmoid or softmax by hand, whose parts may overflow
        if set(b.args) == {a, ONE}:
            return make(Op.SIGMOID, a.args[0])
        parts = {x for x in walk([b], stop=lambda x: x.op != Op.ADD) if x.op != Op.ADD}
        if len(parts) > 2 and a in parts and all(x.op == Op.EXP for x in parts):
            return make(Op.EXP, a.args[0] - log(b))
    return a if b is ONE else make(Op.DIV, a, b)


def chain(a: Expr, b: Expr) -> Expr:
    """Return a × b, where 0 × anything is 0."""
    if a is ZERO or b is ZERO:
        return ZERO
    if a.op == Op.CONSTANT and b.op == Op.CONSTANT:
        return a * b
    return b if a is ONE else a if b is ONE else make(Op.CHAIN, a, b)


def times(a: Expr, b: Expr) -> Expr:
    """Return a × b, which is 0 if either is the constant 0."""
    return ZERO if ZERO in (a, b) else Op.SQUARE(a) if a is b else a * b


def over(a: Expr, b: Expr) -> Expr:
    """Return a / b, which is 0 if a is the constant 0."""
    return ZERO if a is ZERO else a / b


def compare(op: Op, a: Expr, b: Expr) -> Expr:
    """Return a < b, a ≤ b or a = b."""
    if a.low > b.high or (op == Op.EQUAL and a.high < b.low) or (op == Op.LESS and a.low >= b.high):
        return ZERO
    if (op == Op.LESS and a.high < b.low) or (op == Op.LESS_EQUAL and a.high <= b.low):
        return ONE
    return make(op, a, b)


def switch(condition: Expr, a: Expr, b: Expr) -> Expr:
    """Return a where the condition is not 0, and b elsewhere."""
    if condition.low > 0 or condition.high < 0 or a is b:
        return a
    if condition is ZERO:
        return b
    return make(Op.SWITCH, condition, a, b)


def choose(condition: Expr, a: Expr, b: Expr) -> Expr:
    """As ``switch``, but when data picks between f(a) and f(b), compute f only once."""
    if condition.by_parameter:
        return switch(condition, _given(a, condition, True), _given(b, condition, False))
    alike = a.op == b.op and a.payload == b.payload and isinstance(a.op, Op) and a.op != Op.SWITCH
    if alike and a is not b and a.args and a.by_parameter and (a.by_row or b.by_row):
        differing = [x is not y for x, y in zip(a.args, b.args)]
        if sum(differing) == 1 or a.op == Op.SUB:
            args = (choose(condition, x, y) for x, y in zip(a.args, b.args))
            return make(a.op, *args, payload=a.payload)
    return switch(condition, a, b)


def _given(root: Expr, condition: Expr, holds: bool) -> Expr:
    """Resolve inner switches on the same condition. Intervals would mix up their branches."""
    new: dict[Expr, Expr] = {}
    for expr in walk([root], stop=lambda e: not e.by_parameter):
        args = [new.get(arg, arg) for arg in expr.args]
        if expr.op == Op.SWITCH and expr.args[0] is condition:
            new[expr] = args[1 if holds else 2]
        elif any(arg in new for arg in expr.args):
            new[expr] = make(expr.op, *args, payload=expr.payload)
    return new.get(root, root)


def power(a: Expr, b: Expr) -> Expr:
    """Return a to the power b."""
    if b is HALF:
        return make(Op.SQRT, a)
    if b.op != Op.CONSTANT or not b.payload.is_integer():
        return make(Op.POW if a.by_parameter or b.by_parameter else Op.POW_OF_DATA, a, b)
    if b.payload < 0:
        return 1 / power(a, -b)
    if b.payload < 2:
        return a if b.payload else ONE
    squared = make(Op.SQUARE, power(a, constant(b.payload // 2)))
    return squared * a if b.payload % 2 else squared


def _is_exponential(a: Expr) -> bool:
    """Whether ``log`` can undo a part of ``a``."""
    if a.op in (Op.MUL, Op.DIV, Op.ADD, Op.SQRT, Op.SQUARE):
        positive = all(x.low > 0 for x in a.args)
        return (positive or a.op in (Op.MUL, Op.DIV)) and any(
            x.low > 0 and _is_exponential(x) for x in a.args
        )
    if a.op == Op.SWITCH:
        return any(map(_is_exponential, a.args[1:]))
    return a.op in (Op.EXP, Op.SIGMOID, Op.ERFC)


def log(a: Expr) -> Expr:
    """Return log(a), taken apart where that avoids an overflow or underflow inside."""
    if not _is_exponential(a):
        return make(Op.LOG, a)
    if a.op == Op.EXP:
        return a.args[0]
    if a.op == Op.SIGMOID:
        return -make(Op.SOFTPLUS, -a.args[0])
    if a.op == Op.ERFC:
        return make(Op.LOG_ERFC, a.args[0])
    if a.op == Op.SWITCH:
        return choose(a.args[0], log(a.args[1]), log(a.args[2]))
    if a.op in (Op.SQRT, Op.SQUARE):
        return log(a.args[0]) * (0.5 if a.op == Op.SQRT else 2.0)
    x, y = map(log, a.args)
    return x + y if a.op == Op.MUL else x - y if a.op == Op.DIV else logaddexp(x, y)


def log1p(a: Expr) -> Expr:
    """Return log(1 + a)."""
    whole = 1 - a.args[0] if a.op == Op.NEG else 1 + a
    simplified = whole.op not in (Op.ADD, Op.SUB) or a.op == Op.EXP
    return log(whole) if simplified else make(Op.LOG1P, a)


def log1mexp(a: Expr) -> Expr:
    """Return log(1 − exp(a)). Twice over, as in a censored row, it undoes itself."""
    is_masked, rest = _mask(a)
    if rest.op != Op.LOG1MEXP:
        return make(Op.LOG1MEXP, a)
    x = rest.args[0]
    return switch(is_masked, ZERO, switch(compare(Op.LESS_EQUAL, x, ZERO), x, MINUS_INFINITY))


def logaddexp(a: Expr, b: Expr) -> Expr:
    """Return log(exp(a) + exp(b))."""
    (first, x), (second, y) = _mask(a), _mask(b)
    if first is not ZERO or second is not ZERO:  # the derivative at (−inf, −inf) is undefined
        if first is second:
            return switch(first, MINUS_INFINITY, logaddexp(x, y))
        some = switch(first, y, switch(second, x, logaddexp(x, y)))
        return switch(switch(first, second, ZERO), MINUS_INFINITY, some)
    if a is ZERO or b is ZERO:
        return make(Op.SOFTPLUS, a + b)
    return make(Op.LOGADDEXP, a, b)


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] = lambda _: False) -> Iterator[Expr]:
    """Yield each expression under ``roots`` once, after its arguments; look no further at stop."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, ready = stack.pop()
        if ready:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            if not stop(expr):
                stack.extend((arg, False) for arg in reversed(expr.args))


def substitute(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """Return ``roots`` with some of their parts replaced."""
    new = dict(replacements)
    for expr in walk(roots, stop=replacements.__contains__):
        if expr not in new:
            new[expr] = make(expr.op, *(new[arg] for arg in expr.args), payload=expr.payload)
    return [new[root] for root in roots]
