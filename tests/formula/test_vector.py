"""The SIMD functions agree with NumPy's and SciPy's over the whole range of floats."""

import numpy as np
import pytest
from scipy import special

from pymc_tall.formula import expressions as ex
from pymc_tall.formula.assemble import assemble
from pymc_tall.formula.operations import Op
from pymc_tall.formula.program import run
from pymc_tall.formula.taylor import argument

TRUTH = {
    Op.EXP: np.exp,
    Op.LOG: np.log,
    Op.LOG1P: np.log1p,
    Op.SIGMOID: special.expit,
    Op.SOFTPLUS: lambda x: -special.log_expit(-x),
    Op.EXPM1: np.expm1,
    Op.ARCTAN: np.arctan,
    Op.LOG1MEXP: lambda x: np.where(x < -0.7, np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
}
# With each, the error that is allowed, in units of 1e-15. Part of it is that of rounding x.
SPECIAL = {
    Op.SIN: (np.sin, lambda x, y: np.minimum(abs(x), 2e15)),
    Op.ERFC: (special.erfc, lambda x, y: (3 + np.clip(x, 0, 30) ** 2 / 4) * y),
    Op.ERFCX: (special.erfcx, lambda x, y: (3 + np.clip(x, -30, 0) ** 2 / 4) * y),
    Op.LGAMMA: (special.gammaln, lambda x, y: 8 + 2 * abs(y)),
    Op.PSI: (lambda x: np.where(x > 0, special.psi(x), np.nan), lambda x, y: 2 + abs(y)),
}
SIZES = np.concatenate([np.geomspace(5e-324, 1e308, 20_000), np.linspace(0, 750, 20_000), [1, 2]])
FINITE = np.concatenate([SIZES, -SIZES, 1 + np.linspace(-1e-9, 1e-9, 101)])


def ours(op, x):
    return run(assemble([ex.make(op, argument(0))]), x[None], x[None])[0]


@pytest.mark.parametrize("op", TRUTH)
def test_against_numpy(op):
    x = np.r_[FINITE, np.inf, -np.inf, np.nan]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(ours(op, x), TRUTH[op](x), rtol=1e-15, atol=1e-307)


@pytest.mark.parametrize("repeats", [1, 7])
@pytest.mark.parametrize("op", SPECIAL)
def test_against_scipy(op, repeats):
    x, (truth, allowed) = np.r_[FINITE[abs(FINITE) < 1e300], np.nan].repeat(repeats), SPECIAL[op]
    x = x[~(abs(x) < 1e-300) | (x == 0)]  # below it, SciPy's gammaln overflows
    with np.errstate(all="ignore"):
        found, y = ours(op, x), truth(x)
        is_finite = np.isfinite(y)
        np.testing.assert_array_equal(found[~is_finite], y[~is_finite])
        excess = abs(found - y) / (1e-15 * allowed(x, y) + 1e-307)
    assert excess[is_finite].max() < 1, x[is_finite][excess[is_finite].argmax()]


def test_powers_against_numpy():
    bases = np.r_[np.geomspace(1e-30, 1e30, 201), 0, 1, 2, np.inf]
    exponents = np.r_[np.linspace(-9, 9, 73), 0.3, 1e-9]
    pairs = np.array(np.meshgrid(np.r_[bases, -bases[:-1], np.nan], exponents)).reshape(2, -1)
    pairs = pairs[:, ~(np.signbit(pairs[0]) & (pairs[0] == 0))].copy()  # −0 counts as 0
    found = run(assemble([argument(0) ** argument(1)]), pairs, pairs)[0]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, np.power(*pairs), rtol=2e-13)  # 600 × the precision


def test_a_power_of_data_is_not_rounded():
    k = np.arange(16.0)[None]
    program = assemble([ex.constant(10) ** ex.make(Op.COLUMN, payload=0)])
    assert (run(program, k, k) == 10**k).all()
