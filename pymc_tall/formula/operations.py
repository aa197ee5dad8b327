"""The table of scalar operations. To add one, add an entry to ``Op``.

In a derivative, y is the result, and dx the rate of change of x. ``@`` is the product of the chain
rule, in which 0 × anything is 0. An interval that may hold an undefined value is (−inf, inf).
"""

import inspect
import math
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from pymc_tall.formula import ranges, special, vector


class Rules(NamedTuple):
    """All that is known of an operation. ``value`` and ``interval`` are compiled by numba."""

    value: Callable | None = None  # of numbers
    derivative: Callable | None = None  # (y, arguments, their rates) → dy. None: it only jumps
    # From the ends of each argument to the ends of the result. None: the values at the lower ends
    # and at the upper ends are those, as the function is monotone.
    interval: Callable | None = None
    tensor: str = ""  # its name in ``pytensor.tensor``
    limits: tuple[float, float] = (-math.inf, math.inf)  # of all its values
    fixed: int = 0  # so many first arguments must be data, or the operation counts as foreign
    slow: bool = False  # then rows that repeat their neighbours' arguments copy the results
    error: float = 0  # of rounding where its value is near 0, in units of the machine's precision


TINY = 5e-324  # the smallest positive number
_POSITIVE, _SHARE = (TINY, math.inf), (0.0, 1.0)
_TWO_BY_ROOT_PI = 2 / math.sqrt(math.pi)


def _gamma_density(a: Any, x: Any) -> Any:
    return Op.EXP((a - 1) @ Op.LOG(x) - x - Op.LGAMMA(a))


class Op(IntEnum):
    """The scalar operations. Truth values are 0 and 1. Call one to get its expression."""

    rules: Rules

    def __new__(cls, *rules: Any) -> "Op":
        op = int.__new__(cls, len(cls.__members__) + 1)
        op._value_, op.rules = int(op), Rules(*rules)
        return op

    def __call__(self, first: Any, *rest: Any) -> Any:
        return first.apply(self, *rest)

    @property
    def n_inputs(self) -> int:
        """The arguments of an operation that has a value."""
        return len(inspect.signature(self.rules.value).parameters)  # type: ignore[arg-type]

    # The interpreter does these five itself.
    CONSTANT = Rules()
    COLUMN = Rules()  # read the row's data
    ARGUMENT = Rules()  # read a predictor, or another number that the caller supplies
    OUTPUT = Rules()
    FOREIGN = Rules()  # computed by NumPy or SciPy; it has no interval rule

    # fmt: off
    ADD = Rules(lambda a, b: a + b, lambda y, a, b, da, db: da + db, None, "add")
    SUB = Rules(lambda a, b: a - b, lambda y, a, b, da, db: da - db, ranges.difference, "sub")
    MUL = Rules(lambda a, b: a * b, lambda y, a, b, da, db: da @ b + a @ db, ranges.product, "mul")
    CHAIN = Rules(ranges.times, lambda y, a, b, da, db: da @ b + a @ db, ranges.product)
    DIV = Rules(lambda a, b: a / b, lambda y, a, b, da, db: (da - y @ db) @ (1 / b), ranges.ratio,
                "true_div")
    NEG = Rules(lambda x: -x, lambda y, x, dx: -dx, None, "neg")
    SQUARE = Rules(lambda x: x * x, lambda y, x, dx: (2 * x) @ dx,
                   ranges.square, "sqr", (0, math.inf))
    # For sizes in bounds. A model's abs becomes a SWITCH, so that its kink is noticed.
    ABS = Rules(lambda x: abs(x), lambda y, x, dx: Op.LESS(x, x.constant(0)).pick(-dx, dx),
                ranges.size)
    SWITCH = Rules(lambda c, a, b: a if c != 0 else b,
                   lambda y, c, a, b, dc, da, db: c.pick(da, db), ranges.switch, "switch")
    POW = Rules(vector.power,
                lambda y, a, b, da, db: da @ (b @ a ** (b - 1)) + db @ (y @ a.log()), ranges.power,
                "pow")
    # Twice as slow. Data may be rounded or compared, and then 10² must be 100.
    POW_OF_DATA = Rules(lambda a, b: a**b, POW[1], ranges.power, "pow")
    LOGADDEXP = Rules(vector.logaddexp,
                      lambda y, a, b, da, db: (p := Op.SIGMOID(b - a)) @ db + p.complement() @ da,
                      None, "logaddexp")

    LESS = Rules(lambda a, b: 1.0 * (a < b), None, ranges.less, "lt", _SHARE)
    LESS_EQUAL = Rules(lambda a, b: 1.0 * (a <= b), None, ranges.less_equal, "le", _SHARE)
    EQUAL = Rules(lambda a, b: 1.0 * (a == b), None, ranges.equal, "eq", _SHARE)
    IS_NAN = Rules(lambda x: 1.0 * math.isnan(x), None, ranges.not_finite, "isnan", _SHARE)
    IS_INF = Rules(lambda x: 1.0 * math.isinf(x), None, ranges.not_finite, "isinf", _SHARE)
    FLOOR = Rules(lambda x: np.floor(x), None, None, "floor")

    EXP = Rules(vector.exp, lambda y, x, dx: y @ dx, None, "exp", _POSITIVE)
    EXPM1 = Rules(vector.expm1, lambda y, x, dx: Op.EXP(x) @ dx, None, "expm1")
    LOG = Rules(vector.log, lambda y, x, dx: (1 / x) @ dx, None, "log")
    LOG1P = Rules(vector.log1p, lambda y, x, dx: (1 / (1 + x)) @ dx, None, "log1p")
    LOG1MEXP = Rules(vector.log1mexp, lambda y, x, dx: (Op.EXP(x) / Op.EXPM1(x)) @ dx, None,
                     "log1mexp", slow=True)
    SQRT = Rules(lambda x: math.sqrt(x), lambda y, x, dx: (0.5 / y) @ dx, None, "sqrt")
    SIGMOID = Rules(vector.sigmoid, lambda y, x, dx: (y * y.complement()) @ dx,
                    None, "sigmoid", (TINY, 1))
    SOFTPLUS = Rules(vector.softplus, lambda y, x, dx: Op.SIGMOID(x) @ dx,
                     None, "softplus", _POSITIVE)
    SIN = Rules(vector.sin, lambda y, x, dx: Op.SIN(x + math.pi / 2) @ dx, ranges.sine,
                "sin", slow=True)
    ARCTAN = Rules(vector.arctan, lambda y, x, dx: (1 / (1 + x**2)) @ dx,
                   None, "arctan", slow=True)
    ERFC = Rules(special.erfc, lambda y, x, dx: (-_TWO_BY_ROOT_PI * Op.EXP(-(x**2))) @ dx,
                 tensor="erfc", limits=(TINY, 2), slow=True)
    LOG_ERFC = Rules(special.log_erfc,
                     lambda y, x, dx: (-_TWO_BY_ROOT_PI * Op.EXP(-(x**2) - y)) @ dx,
                     slow=True, error=4)
    ERFCX = Rules(special.erfcx, lambda y, x, dx: (2 * x * y - _TWO_BY_ROOT_PI) @ dx, None, "erfcx",
                  _POSITIVE, slow=True)
    LGAMMA = Rules(special.lgamma, lambda y, x, dx: Op.PSI(x) @ dx, ranges.lgamma, "gammaln",
                   slow=True, error=16)  # it is a difference of two numbers of about that size
    PSI = Rules(special.psi, lambda y, x, dx: Op.POLYGAMMA(x.constant(1), x) @ dx, None, "psi",
                slow=True)
    POLYGAMMA = Rules(special.polygamma, lambda y, k, x, dk, dx: Op.POLYGAMMA(k + 1, x) @ dx, None,
                      "polygamma", fixed=1, slow=True)
    GAMMAINC = Rules(special.gammainc, lambda y, a, x, da, dx: _gamma_density(a, x) @ dx, None,
                     "gammainc", _SHARE, fixed=1, slow=True)
    GAMMAINCC = Rules(special.gammaincc, lambda y, a, x, da, dx: -_gamma_density(a, x) @ dx, None,
                      "gammaincc", _SHARE, fixed=1, slow=True)
    # fmt: on


STEPS = [op for op in Op if op.rules.value and not op.rules.derivative]  # constant but for jumps
