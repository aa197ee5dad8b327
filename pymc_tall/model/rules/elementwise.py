"""PyTensor's scalar operations, written in those of ``kernels.program``."""

import math
import zlib
from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module
from typing import Any

import numpy as np
import pytensor.scalar as ps

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.expressions import ONE, ZERO, Expr, make
from pymc_tall.formula.program import FOREIGN_FUNCTIONS, Op

Rule = Callable[..., Expr]

_less, _less_equal, _equal = (partial(ex.compare, op) for op in (Op.LESS, Op.LESS_EQUAL, Op.EQUAL))
_exp, _floor, _sin = (partial(make, op) for op in (Op.EXP, Op.FLOOR, Op.SIN))


def _product(*args: Expr) -> Expr:
    return reduce(ex.multiply, args)


def _any(first: Expr, *rest: Expr) -> Expr:
    return ex.switch(first, ONE, _any(*rest)) if rest else first


def _maximum(a: Expr, b: Expr) -> Expr:
    return ex.switch(_less(a, b), b, a)


def _minimum(a: Expr, b: Expr) -> Expr:
    return ex.switch(_less(b, a), b, a)


def _truncate(a: Expr) -> Expr:
    return ex.switch(_less(a, ZERO), -_floor(-a), _floor(a))


def _polygamma(order: float, a: Expr) -> Expr:
    return make(Op.POLYGAMMA, a, payload=int(order))


# Every kink and jump is written as a comparison or a floor, which is how the bounds find them.
_RULES: dict[type, Rule] = {
    ps.Add: lambda *args: ex.total(args),
    ps.Mul: _product,
    ps.Sub: ex.subtract,
    ps.TrueDiv: lambda a, b: a / b,
    ps.Neg: lambda a: -a,
    ps.Reciprocal: lambda a: 1 / a,
    ps.Pow: ex.power,
    ps.Sqr: partial(make, Op.SQUARE),
    ps.Sqrt: partial(make, Op.SQRT),
    ps.Identity: lambda a: a,
    ps.Real: lambda a: a,
    ps.Conj: lambda a: a,
    ps.Exp: _exp,
    ps.Exp2: lambda a: _exp(a * math.log(2)),
    ps.Expm1: partial(make, Op.EXPM1),
    ps.Log: ex.log,
    ps.Log2: lambda a: ex.log(a) / math.log(2),
    ps.Log10: lambda a: ex.log(a) / math.log(10),
    ps.Log1p: ex.log1p,
    ps.Log1mexp: partial(make, Op.LOG1MEXP),
    ps.Sigmoid: partial(make, Op.SIGMOID),
    ps.Softplus: partial(make, Op.SOFTPLUS),
    ps.Tanh: lambda a: 2 * make(Op.SIGMOID, 2 * a) - 1,
    ps.Sinh: lambda a: (_exp(a) - _exp(-a)) / 2,
    ps.Cosh: lambda a: (_exp(a) + _exp(-a)) / 2,
    ps.ArcTanh: lambda a: (ex.log1p(a) - ex.log1p(-a)) / 2,
    ps.Sin: _sin,
    ps.Cos: lambda a: _sin(a + math.pi / 2),
    ps.Tan: lambda a: _sin(a) / _sin(a + math.pi / 2),
    ps.ArcTan: partial(make, Op.ARCTAN),
    ps.Erf: lambda a: make(Op.ERFC, -a) - 1,
    ps.Erfc: partial(make, Op.ERFC),
    ps.Erfcx: partial(make, Op.ERFCX),
    ps.GammaLn: partial(make, Op.LGAMMA),
    ps.Psi: partial(_polygamma, 0),
    ps.TriGamma: partial(_polygamma, 1),
    ps.LT: _less,
    ps.LE: _less_equal,
    ps.GT: lambda a, b: _less(b, a),
    ps.GE: lambda a, b: _less_equal(b, a),
    ps.EQ: _equal,
    ps.NEQ: lambda a, b: 1 - _equal(a, b),
    ps.IsNan: partial(make, Op.IS_NAN),
    ps.IsInf: partial(make, Op.IS_INF),
    ps.Switch: ex.choose,
    ps.Maximum: _maximum,
    ps.Minimum: _minimum,
    ps.Clip: lambda a, low, high: ex.switch(_less(a, low), low, _minimum(a, high)),
    ps.Abs: lambda a: ex.switch(_less(a, ZERO), -a, a),
    ps.Sign: lambda a: _less(ZERO, a) - _less(a, ZERO),
    ps.Floor: _floor,
    ps.Ceil: lambda a: -_floor(-a),
    ps.Trunc: _truncate,
}
# On integers these work bit by bit, so they are for booleans only.
_LOGIC: dict[type, Rule] = {
    ps.AND: ex.multiply,
    ps.Mul: _product,
    ps.OR: _any,
    ps.Add: _any,
    ps.XOR: _RULES[ps.NEQ],
    ps.Invert: lambda a: 1 - a,
}


def native_rule(scalar_op: Any, input_dtype: str, output_dtype: str) -> Rule | None:
    """Return the rule for a scalar operation, or None if the kernels cannot do it themselves."""
    if "complex" in input_dtype + output_dtype:
        return None
    if isinstance(scalar_op, ps.Cast):
        if output_dtype == "bool":
            return lambda a: 1 - _equal(a, ZERO)
        return _truncate if "int" in output_dtype and "float" in input_dtype else lambda a: a
    if output_dtype == "bool" and type(scalar_op) in _LOGIC:
        return _LOGIC[type(scalar_op)]
    return _RULES.get(type(scalar_op))


def foreign_rule(scalar_op: Any, n_inputs: int) -> Rule | None:
    """Return a rule that leaves an operation to NumPy or SciPy. It gets no bound."""
    if n_inputs > 4 or scalar_op.nout != 1:
        return None
    key = register_foreign(scalar_op, n_inputs)

    def apply(*args: Expr) -> Expr:
        is_gamma = isinstance(scalar_op, (ps.GammaInc, ps.GammaIncC))
        if is_gamma and args[0].op == Op.CONSTANT and args[0].payload in range(1, 30):
            # With a whole first argument these are elementary, as in a Poisson truncated at 0.
            x, count = args[1], int(args[0].payload)
            series = ex.total(
                [ex.power(x, ex.constant(k)) / math.factorial(k) for k in range(count)]
            )
            if isinstance(scalar_op, ps.GammaIncC):
                return _exp(-x) * series
            if count == 1:
                return -make(Op.EXPM1, -x)
        return make(Op.FOREIGN, *args, payload=key)

    return apply


def as_function(scalar_op: Any) -> Callable[..., np.ndarray]:
    """Return a scalar operation as a function of arrays."""
    if isinstance(scalar_op, (ps.Add, ps.Mul)):  # of any number of inputs
        return lambda *args: reduce(np.add if isinstance(scalar_op, ps.Add) else np.multiply, args)
    if spec := getattr(scalar_op, "nfunc_spec", None):
        module, _, name = spec[0].rpartition(".")
        return getattr(import_module(module or "numpy"), name)
    return np.vectorize(scalar_op.impl, otypes=[float])


FOREIGN_OPS: dict[int, tuple[Any, int]] = {}


def register_foreign(scalar_op: Any, n_inputs: int) -> int:
    """Make an operation known to this process's kernels, and return its key."""
    key = zlib.crc32(f"{type(scalar_op).__module__}.{type(scalar_op)}.{scalar_op}".encode())
    FOREIGN_OPS[key] = scalar_op, n_inputs
    FOREIGN_FUNCTIONS[key] = as_function(scalar_op), n_inputs
    return key
