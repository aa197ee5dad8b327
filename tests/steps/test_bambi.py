import numpy as np
import pandas as pd
import pytest

import pymc_tall as tall
from tests import helpers


@pytest.mark.slow
def test_bambi_with_group_terms_matches_nuts():
    bambi = pytest.importorskip("bambi")
    rng, n = np.random.default_rng(0), 4000
    table = pd.DataFrame({"x": rng.normal(size=n), "g": rng.integers(15, size=n)})
    table["y"] = rng.normal(size=15)[table.g] * (1 + table.x / 3) + table.x + rng.normal(size=n)
    spec = bambi.Model("y ~ x + (x | g)", table, categorical="g")
    spec.build()
    options = {"chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}
    ours = spec.fit(step=helpers.quietly(tall.ConfidenceMH, spec.backend.model), **options)
    theirs = spec.fit(inference_method="pymc", draws=2000, **options)
    for name in ("Intercept", "x", "sigma", "1|g_sigma", "x|g_sigma"):
        a, b = ours.posterior[name].values, theirs.posterior[name].values
        assert helpers.two_sample_z(a, b) < helpers.Z_LIMIT
