"""A random graph is refused, or split so that it equals PyMC's logp and its bounds hold."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pymc_tall as tall
from tests import uncompiled

N = 1200
rng = np.random.default_rng(0)
X, x, g = rng.normal(size=(N, 3)), rng.normal(size=N), rng.integers(6, size=N)
y, order = rng.normal(size=N), rng.permutation(N)

LEAVES = {
    "dot": lambda p: X @ p["beta"],
    "sum": lambda p: (X.T * p["beta"][:, None]).sum(0),
    "line": lambda p: p["beta"][0] + p["tau"] * x,
    "group": lambda p: p["z"][g],
    "scaled": lambda p: p["tau"] * p["z"][g] * x,
    "data": lambda p: p["beta"][1] * pt.cumsum(pt.as_tensor(x)) / 30,
}
ROW_WISE = {
    "tanh": pt.tanh, "sin": pt.sin, "softplus": pt.softplus, "abs": abs, "erf": pt.erf,
    "square": lambda a: a**2 / 4, "relu": lambda a: pt.maximum(a, 0.1),
    "step": lambda a: 1.0 * (a > 0.2),
    "lag": lambda a: pt.concatenate([a[:1], a[:-1]]), "reverse": lambda a: a[::-1],
    "shuffle": lambda a: a[order], "bessel": lambda a: pt.log(pt.i0(pt.tanh(a))),
}  # fmt: skip
# Blocks of 1 to about 15 rows, in any order. In the second set, one has 300.
BLOCKS = [rng.integers(250, size=N), np.where(order < 300, 0, rng.integers(200, size=N))]
ACROSS_ROWS = {
    "cumsum": lambda a: pt.cumsum(a) / N, "sort": pt.sort, "centre": lambda a: a - a.mean(),
    "softmax": lambda a: pt.special.softmax(a, axis=0), "top": lambda a: a / (1 + abs(a).max()),
}  # fmt: skip
PAIRS = {
    "add": lambda a, b: a + b, "mul": lambda a, b: a * b / 2, "min": pt.minimum,
    "where": lambda a, b: pt.switch(x > 0, a, b), "logaddexp": pt.logaddexp,
    "ratio": lambda a, b: a / (1 + b**2),
}  # fmt: skip
LIKELIHOODS = {
    "normal": lambda a, p: pm.Normal("y", a, p["tau"], observed=y),
    "student": lambda a, p: pm.StudentT("y", 1 + p["tau"], mu=a, observed=y),
    "logit": lambda a, p: pm.Bernoulli("y", logit_p=a, observed=y > 0),
    "poisson": lambda a, p: pm.Poisson("y", pt.exp(a), observed=g),
    "laplace": lambda a, p: pm.Laplace("y", a, 1, observed=y),
    "blocks": lambda a, p: pm.Potential("y", -pt.sqrt(1 + pt.bincount(BLOCKS[0], (y - a) ** 2))),
    "long block": lambda a, p: pm.Potential("y", -pt.log1p(pt.bincount(BLOCKS[1], pt.softplus(a)))),
    "shares": lambda a, p: pm.Normal(
        "y", a / pt.bincount(BLOCKS[1], pt.softplus(a))[BLOCKS[1]], 1 + p["tau"], observed=y
    ),
    "potential": lambda a, p: pm.Potential("y", -pt.mean((y - a) ** 2) * p["tau"]),
}

trees = st.recursive(
    st.tuples(st.sampled_from(list(LEAVES))),
    lambda inner: (
        st.tuples(st.sampled_from([*ROW_WISE, *ACROSS_ROWS]), inner)
        | st.tuples(st.sampled_from(list(PAIRS)), inner, inner)
    ),
    max_leaves=4,
)


def build(tree, parameters):
    name, *branches = tree
    if not branches:
        return LEAVES[name](parameters)
    return (ROW_WISE | ACROSS_ROWS | PAIRS)[name](*(build(b, parameters) for b in branches))


def names(tree):
    return {tree[0]}.union(*map(names, tree[1:]))


@settings(
    max_examples=80, derandomize=True, deadline=None, database=None,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
@given(trees, st.sampled_from(list(LIKELIHOODS)), st.booleans())
def test_random_graph(tree, likelihood, taylor):
    with pm.Model() as model:
        parameters = {
            "beta": pm.Normal("beta", shape=3),
            "z": pm.Normal("z", shape=6),
            "tau": pm.HalfNormal("tau"),
        }
        LIKELIHOODS[likelihood](build(tree, parameters), parameters)
    try:
        parts = uncompiled.split(model)
    except tall.NotTallError:
        assert names(tree) & ACROSS_ROWS.keys()
        return
    assert not names(tree) & ACROSS_ROWS.keys()
    uncompiled.assert_equals_logp(model, parts)
    residuals = uncompiled.bounded(parts, taylor)
    if "bessel" in names(tree):
        assert residuals.region_bound() is None
    else:
        assert uncompiled.worst_ratio(residuals, tries=2) <= 1
