"""The SIMD exponentials and logarithms agree with NumPy's over the whole range of floats."""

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
}


@pytest.mark.parametrize("op", TRUTH)
def test_against_numpy(op):
    sizes = np.concatenate(
        [np.geomspace(5e-324, 1e308, 20_000), np.linspace(0, 750, 20_000), [1, np.inf, np.nan]]
    )
    x = np.concatenate([sizes, -sizes, 1 + np.linspace(-1e-9, 1e-9, 101)])[None]
    with np.errstate(all="ignore"):
        ours = run(assemble([ex.make(op, argument(0))]), x, x)
        np.testing.assert_allclose(ours, TRUTH[op](x), rtol=1e-15, atol=1e-307)
