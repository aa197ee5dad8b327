"""Time and memory of loo, score, predict and predictive_check: a million rows and 4,000 draws.

Each runs in a process of its own, compilation included. The peer is PyMC's own function on 100 of the
draws, with its time and the size of its result scaled up to 4,000.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import expit

import pymc_tall as tall

ROWS, GROUPS = 1_000_000, 500
CALLS = {
    "loo": lambda fit: tall.loo(fit, progressbar=False),
    "loo(groups=)": lambda fit: tall.loo(fit, groups="g", progressbar=False),
    "score": lambda fit: tall.score(fit, progressbar=False),
    "predict": lambda fit: tall.predict(fit, progressbar=False),
    "predict(by=)": lambda fit: tall.predict(fit, by="g", progressbar=False),
    "predictive_check(by=)": lambda fit: tall.predictive_check(fit, by="g", progressbar=False),
}
PEERS = {
    "pm.compute_log_likelihood": lambda few: pm.compute_log_likelihood(few, progressbar=False),
    "pm.sample_posterior_predictive": lambda few: pm.sample_posterior_predictive(
        few, progressbar=False
    ),
}


def build():
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=(ROWS, 3)), rng.integers(GROUPS, size=ROWS)
    y = rng.random(ROWS) < expit(x @ [0.5, -0.3, 0.1] + rng.normal(-1, 0.5, GROUPS)[g])
    with pm.Model() as model:
        a = pm.Normal("a", pm.Normal("mu"), pm.HalfNormal("sd"), shape=GROUPS)
        eta = pm.Data("x", x) @ pm.Normal("b", shape=3) + a[pm.Data("g", g)]
        pm.Bernoulli("y", logit_p=eta, observed=y)
    return model


def measure(name, path):
    fit = az.from_netcdf(path)
    with build():
        if name in PEERS:
            PEERS[name](fit.isel(draw=slice(1)))  # it compiles
            start = time.perf_counter()
            PEERS[name](fit.isel(draw=slice(25)))
            print(f"{name:32}{40 * (time.perf_counter() - start):6.0f} s {32:6} GB (scaled up)")
            return
        start = time.perf_counter()
        CALLS[name](fit)
    report(name, start)


def bambi_table(n):
    rng = np.random.default_rng(n)
    rows = pd.DataFrame({"x": rng.normal(size=n), "age": rng.uniform(18, 80, n)})
    rows = rows.assign(kind=rng.choice(list("abcdefgh"), n), g=rng.integers(50, size=n))
    return rows.assign(y=rng.binomial(1, expit(rows["x"] + np.sin(rows["g"]))))


def measure_bambi():
    import bambi

    formula, priors = (
        "y ~ x + bs(age, df=5) + kind + (1 | g)",
        {"common": bambi.Prior("Normal", mu=0, sigma=2)},
    )
    spec = bambi.Model(formula, bambi_table(20_000), "bernoulli", priors)
    fit = spec.fit(step=tall.ConfidenceMH(model=spec), chains=4, random_seed=0, progressbar=False)
    new, start = bambi_table(ROWS), time.perf_counter()
    tall.predict(fit, spec, data=new, progressbar=False)
    report("predict, Bambi's new table", start)


def report(name, start):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux counts in kB
    print(f"{name:32}{time.perf_counter() - start:6.0f} s {peak:6.2f} GB")


def fit_and_save(path):
    with build():
        pm.sample(step=tall.ConfidenceMH(), chains=4, random_seed=0, progressbar=False).to_netcdf(
            path
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["bambi"]:
        measure_bambi()
    elif sys.argv[1:]:
        fit_and_save(sys.argv[2]) if sys.argv[1] == "fit" else measure(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            for name in ["fit", *CALLS, "bambi", *PEERS]:
                subprocess.run([sys.executable, __file__, name, Path(folder, "fit.nc")], check=True)
