"""The toy experiment of Bardenet, Doucet & Holmes (2017), and naive subsampling on the same data.

A normal model with a flat prior on (μ, log σ) is fitted to 100,000 Gaussian or LogNormal values, by
a random walk. The posterior is known, so each method's error can be measured.
"""

import warnings

import numpy as np
import pymc as pm
from scipy import special

import pymc_tall as tall

N = 100_000
METHODS = {
    "Austerity": (tall.AusterityMH, {"epsilon": 0.05, "batch_size": 100}),
    "confidence, no proxy": (tall.ConfidenceMH, {"delta": 0.1, "bound": "serfling", "proxy": None}),
    "confidence, proxy": (tall.ConfidenceMH, {"delta": 0.1}),
    "  with Bernstein's bound": (tall.ConfidenceMH, {"delta": 0.1, "bound": "bernstein"}),
    "naive": (tall.NaiveMH, {"batch_size": 100}),
}


def exact_posterior(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and sds of μ and log σ."""
    n, squares = len(y), ((y - y.mean()) ** 2).sum()
    means = y.mean(), (np.log(squares / 2) - special.digamma((n - 1) / 2)) / 2
    variances = squares / n / (n - 3), special.polygamma(1, (n - 1) / 2) / 4
    return np.array(means), np.sqrt(variances)


def run(y: np.ndarray, method: type, options: dict) -> dict[str, float]:
    """Return the rows a step, the largest error of a mean in sds, and the worst ratio of sds."""
    with pm.Model(), warnings.catch_warnings():
        warnings.simplefilter("ignore", tall.TallWarning)
        pm.Normal("y", pm.Flat("mu"), pm.math.exp(pm.Flat("log_sigma")), observed=y)
        step = method(proposal="random_walk", steps_per_draw=1, **options)
        draws = 4000 if step.plan.rows_per_draw < N / 2 else 800
        idata = pm.sample(draws, tune=200, step=step, chains=2, random_seed=1, progressbar=False)
    values = np.array([idata.posterior[name].values.ravel() for name in ("mu", "log_sigma")])
    means, sds = exact_posterior(y)
    return {
        "rows": float(idata.sample_stats["rows_read"].mean()),
        "bias": np.abs((values.mean(axis=1) - means) / sds).max(),
        "width": max(values.std(axis=1) / sds, key=lambda ratio: abs(np.log(ratio))),
    }


if __name__ == "__main__":
    gaussian = np.random.default_rng(1).normal(size=N)
    for kind, y in {"Gaussian": gaussian, "LogNormal": np.exp(gaussian)}.items():
        for name, (method, options) in METHODS.items():
            line = "{rows:9,.0f} rows a step, mean off by {bias:5.2f} sd, sd × {width:.2f}"
            print(f"{kind:10}{name:25}" + line.format(**run(y, method, options)), flush=True)
