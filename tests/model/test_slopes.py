"""The program for the base's gradient agrees with PyMC's own, whatever the prior."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_tall.formula.program import run
from pymc_tall.model.reader import ModelReader

PRIORS = {
    "hierarchy": lambda: pm.Normal("a", pm.Normal("mu"), pm.HalfCauchy("tau", 1), shape=3),
    "interval": lambda: pm.Beta("p", 2, pm.Gamma("b", 2, 1)),
    "simplex": lambda: pm.Dirichlet("w", np.ones(3)),
    "ordered": lambda: pm.Normal(
        "c", shape=3, transform=pm.distributions.transforms.ordered, initval=[0, 1, 2]
    ),
    "correlated": lambda: pm.MvNormal("v", np.ones(2), [[2, 1], [1, 2]]),
    "zero sum": lambda: pm.ZeroSumNormal("z", shape=4),
    "product": lambda: pm.Potential("q", -pt.sqr(pm.Normal("m", shape=(2, 2)) @ np.ones(2))),
    "softmax": lambda: pm.Potential("q", pt.special.softmax(pm.Normal("m", shape=3), axis=0)[0]),
    "log-sum-exp": lambda: pm.Potential("q", pt.logsumexp(pm.Normal("m", shape=(2, 3)), axis=1)),
    "running product": lambda: pm.Potential("q", pt.cumprod(pm.Normal("m", shape=3))),
}


@pytest.mark.parametrize("prior", PRIORS)
def test_the_gradient_of_a_prior(prior, monkeypatch):
    monkeypatch.setattr("pymc_tall.model.reader.Base", lambda *args: None)  # it need not compile
    with pm.Model() as model:
        PRIORS[prior]()
    reader = ModelReader(model)
    parameters = reader.split().parameters
    program, places = reader.slopes()
    theta = np.random.default_rng(0).normal(size=len(parameters.initial))
    ours = np.zeros(len(theta))
    ours[places[:, 1]] = run(program, np.empty((0, 1)), theta[:, None].copy())[:, 0]
    theirs = model.compile_dlogp(mode="FAST_COMPILE")(parameters.unravel(theta))
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)
