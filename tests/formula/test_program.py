"""Each scalar operation: its value, its derivative and its interval."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.assemble import assemble
from pymc_tall.formula.derivatives import Derivative
from pymc_tall.formula.operations import Op
from pymc_tall.formula.program import run, run_intervals
from pymc_tall.formula.taylor import argument

X, Y = argument(0), argument(1)
UNARY = {
    Op.EXP: np.exp, Op.EXPM1: np.expm1, Op.LOG: np.log, Op.LOG1P: np.log1p, Op.SQRT: np.sqrt,
    Op.SIGMOID: special.expit, Op.SOFTPLUS: lambda x: np.logaddexp(0, x), Op.ERFC: special.erfc,
    Op.ERFCX: special.erfcx, Op.LGAMMA: special.gammaln,
    Op.LOG_ERFC: lambda x: np.log(special.erfcx(x)) - x**2,
    Op.PSI: special.psi, Op.SIN: np.sin, Op.ARCTAN: np.arctan,
    Op.FLOOR: np.floor, Op.SQUARE: np.square, Op.NEG: np.negative,
}  # fmt: skip
BINARY = {
    Op.ADD: np.add, Op.SUB: np.subtract, Op.MUL: np.multiply, Op.CHAIN: np.multiply,
    Op.DIV: np.divide, Op.POW: np.power, Op.POW_OF_DATA: np.power,
    Op.LOGADDEXP: np.logaddexp, Op.LESS: np.less,
    Op.LESS_EQUAL: np.less_equal, Op.EQUAL: np.equal,
}  # fmt: skip
CASES = {
    **{op.name: (ex.make(op, X), lambda x, y, f=f: f(x)) for op, f in UNARY.items()},
    **{op.name: (ex.make(op, X, Y), f) for op, f in BINARY.items()},
    **{
        f"POLYGAMMA{k}": (
            ex.make(Op.POLYGAMMA, ex.constant(k), X),
            lambda x, y, k=k: special.polygamma(k, x),
        )
        for k in range(5)
    },
    **{
        f"{op.name}{a}": (op(ex.constant(a), X), lambda x, y, f=f, a=a: f(a, x))
        for op, f in {Op.GAMMAINC: special.gammainc, Op.GAMMAINCC: special.gammaincc}.items()
        for a in (0.3, 1, 4.5, 30)
    },
    "LOG1MEXP": (ex.make(Op.LOG1MEXP, -X), lambda x, y: np.log(-np.expm1(-x))),
    "SWITCH": (ex.switch(ex.make(Op.LESS, X, Y), X * X, Y), lambda x, y: np.where(x < y, x * x, y)),
}


def evaluate(expr, x, y):
    return run(assemble([expr]), np.empty((0, len(x))), np.array([x, y]))[0]


@pytest.mark.parametrize("name", CASES)
def test_value_and_derivative(name):
    expr, reference = CASES[name]
    x, y = np.exp(np.random.default_rng(0).uniform([[-3], [-1]], [[3.5], [1]], (2, 600)))
    np.testing.assert_allclose(evaluate(expr, x, y), reference(x, y), rtol=1e-10, atol=1e-13)
    h, slope = 1e-6, Derivative({X: ex.ONE, Y: ex.HALF})(expr)
    difference = 1.0 * reference(x + h, y + h / 2) - reference(x - h, y - h / 2)
    np.testing.assert_allclose(evaluate(slope, x, y), difference / (2 * h), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([0.0, 1.0, 2.0]) | st.floats(-9, 9), min_size=4, max_size=4))
def test_interval_holds_every_value(name, ends):
    expr, (lows, highs) = CASES[name][0], np.sort(np.reshape(ends, (2, 2, 1)), axis=0)
    (low,), (high,) = run_intervals(assemble([expr]), np.empty((0, 1)), lows, highs)
    x, y = np.meshgrid(*(np.linspace(a[0], b[0], 25) for a, b in zip(lows, highs)))
    values = evaluate(expr, x.ravel(), y.ravel())
    values = values[np.isfinite(values)]
    slack = 1e-11 * (1 + np.abs(values))
    assert np.all((low - slack <= values) & (values <= high + slack))


def test_logs_of_tiny_probabilities_stay_finite():
    x = np.array([-2000.0, 2000.0])
    p = ex.make(Op.SIGMOID, X)
    np.testing.assert_array_equal(evaluate(ex.log(p), x, x), [-2000, 0])
    np.testing.assert_array_equal(evaluate(ex.log1p(-p), x, x), [0, -2000])
    total = ex.make(Op.EXP, X) + ex.make(Op.EXP, Y)
    np.testing.assert_allclose(evaluate(ex.log(total), x, x), x + np.log(2))


@pytest.mark.parametrize("unknown", [0, max(Op) + 1])
def test_an_unknown_operation_is_an_error(unknown):
    program, x = assemble([ex.make(Op.EXP, X)]), np.ones((1, 2))
    program.code[1, 0] = unknown
    with pytest.raises((RuntimeError, ValueError), match="too short|not a valid Op"):
        run(program, x[:0], x)
    with pytest.raises((RuntimeError, ValueError), match="too short|not a valid Op"):
        run_intervals(program, x[:0], x, 2 * x)
