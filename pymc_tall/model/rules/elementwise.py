"""PyTensor's scalar operations, written in those of ``formula.operations``."""

import math
import zlib
from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.expressions import ONE, ZERO, Expr, make
from pymc_tall.formula.operations import Op
from pymc_tall.formula.program import FOREIGN_FUNCTIONS

Rule = Callable[..., Expr]
_MOST_TERMS = 8  # of a series that is written out: each is differentiated four times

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


def _incomplete_beta(a: Expr, b: Expr, x: Expr) -> Expr:
    """For a whole number b, as where counts are truncated, it is xᵃ Σ_j<b (1 − x)ʲ (a)_j / j!."""
    if b.op != Op.CONSTANT or b.payload not in range(1, _MOST_TERMS + 1):
        return _foreign(pt.betainc.scalar_op, a, b, x)
    series = ONE
    for j in reversed(range(1, int(b.payload))):
        series = 1 + (a + (j - 1)) / j * (1 - x) * series
    return _exp(a * ex.log(x)) * series


def _from_table(op: Op, scalar_op: Any, *args: Expr) -> Expr:
    if any(arg.by_parameter for arg in args[: op.rules.fixed]):
        return _foreign(scalar_op, *args)
    return make(op, *args)


_IN_TABLE = (op for op in Op if hasattr(getattr(pt, op.rules.tensor, None), "scalar_op"))
_SCALAR_OPS = {op: getattr(pt, op.rules.tensor).scalar_op for op in _IN_TABLE}

# What the table lacks is written in its operations, and some that it has are simplified on the way.
# Every kink and jump is written as a comparison or a floor, which is how the bounds find them.
_RULES: dict[type, Rule] = {
    **{type(scalar): partial(_from_table, op, scalar) for op, scalar in _SCALAR_OPS.items()},
    ps.Add: lambda *args: ex.total(args),
    ps.Mul: _product,
    ps.Sub: ex.subtract,
    ps.TrueDiv: lambda a, b: a / b,
    ps.Neg: lambda a: -a,
    ps.Reciprocal: lambda a: 1 / a,
    ps.Pow: ex.power,
    ps.Identity: lambda a: a,
    ps.Real: lambda a: a,
    ps.Conj: lambda a: a,
    ps.Exp2: lambda a: _exp(a * math.log(2)),
    ps.Log: ex.log,
    ps.Log2: lambda a: ex.log(a) / math.log(2),
    ps.Log10: lambda a: ex.log(a) / math.log(10),
    ps.Log1p: ex.log1p,
    ps.Log1mexp: ex.log1mexp,
    ps.Tanh: lambda a: 2 * make(Op.SIGMOID, 2 * a) - 1,
    ps.Sinh: lambda a: (_exp(a) - _exp(-a)) / 2,
    ps.Cosh: lambda a: (_exp(a) + _exp(-a)) / 2,
    ps.ArcTanh: lambda a: (ex.log1p(a) - ex.log1p(-a)) / 2,
    ps.Cos: lambda a: _sin(a + math.pi / 2),
    ps.Tan: lambda a: _sin(a) / _sin(a + math.pi / 2),
    ps.Erf: lambda a: make(Op.ERFC, -a) - 1,
    ps.BetaInc: _incomplete_beta,
    ps.TriGamma: partial(make, Op.POLYGAMMA, ONE),
    ps.LT: _less,
    ps.LE: _less_equal,
    ps.GT: lambda a, b: _less(b, a),
    ps.GE: lambda a, b: _less_equal(b, a),
    ps.EQ: _equal,
    ps.NEQ: lambda a, b: 1 - _equal(a, b),
    ps.IsNan: Op.IS_NAN,
    ps.IsInf: Op.IS_INF,
    ps.Switch: ex.choose,
    ps.Maximum: _maximum,
    ps.Minimum: _minimum,
    ps.Clip: lambda a, low, high: ex.switch(_less(a, low), low, _minimum(a, high)),
    ps.Abs: lambda a: ex.switch(_less(a, ZERO), -a, a),
    ps.Sign: lambda a: _less(ZERO, a) - _less(a, ZERO),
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
    fits = n_inputs <= 4 and scalar_op.nout == 1  # an instruction names four sources
    return partial(_foreign, scalar_op) if fits else None


def _foreign(scalar_op: Any, *args: Expr) -> Expr:
    key = zlib.crc32(f"{type(scalar_op).__module__}.{type(scalar_op)}.{scalar_op}".encode())
    FOREIGN_FUNCTIONS[key] = as_function(scalar_op), len(args), str(scalar_op)
    return make(Op.FOREIGN, *args, payload=key)


def as_function(scalar_op: Any) -> Callable[..., np.ndarray]:
    """Return a scalar operation as a function of arrays."""
    if isinstance(scalar_op, (ps.Add, ps.Mul)):  # of any number of inputs
        return lambda *args: reduce(np.add if isinstance(scalar_op, ps.Add) else np.multiply, args)
    if spec := getattr(scalar_op, "nfunc_spec", None):
        module, _, name = spec[0].rpartition(".")
        return getattr(import_module(module or "numpy"), name)
    return np.vectorize(scalar_op.impl, otypes=[float])
