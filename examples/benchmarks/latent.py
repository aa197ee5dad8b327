"""Latent values beside nutpie: python examples/benchmarks/latent.py ROWS [MODEL ...] [--nutpie]

Neither sampler stores the latent values. nutpie cannot take the discrete flags.
"""

import argparse
import time

import arviz as az
import numpy as np
import nutpie
import pymc as pm
from peers import CHAINS, DRAWS

import pymc_tall as tall


def factor(n: int, rng: np.random.Generator) -> None:
    y = rng.normal(np.outer(rng.normal(size=n), np.linspace(0.5, 1.3, 6)), 0.7)
    mean = pm.Normal("latent", shape=(n, 1)) * pm.HalfNormal("loadings", shape=6)
    pm.Normal("y", mean, pm.HalfNormal("sigma", shape=6), observed=y)


def panel(n: int, rng: np.random.Generator) -> None:
    person, x = np.arange(n) // 5, rng.normal(size=(n, 4))
    y = rng.normal(x @ [1, 2, 0, -1] + rng.normal(3, 1, n // 5)[person], 0.8)
    own = pm.Normal("latent", pm.Normal("mu", 0, 5), pm.HalfNormal("tau"), shape=n // 5)
    pm.Normal("y", own[person] + x @ pm.Normal("b", shape=4), pm.HalfNormal("sigma"), observed=y)


def flags(n: int, rng: np.random.Generator) -> None:
    x = rng.normal(size=n)
    y = rng.normal(1 + 2 * x, np.where(rng.random(n) < 0.1, 5, 1))
    is_outlier, b = pm.Bernoulli("latent", pm.Beta("p", 1, 9), shape=n), pm.Normal("b", shape=2)
    sigma = pm.HalfNormal("sigma") + is_outlier * pm.HalfNormal("more", 5)
    pm.Normal("y", b[0] + b[1] * x, sigma, observed=y)


MODELS = {build.__name__: build for build in (factor, panel, flags)}


def summary(idata, names: list[str], started: float) -> tuple[str, float]:
    """Return a cell of the table, and the ESS per second."""
    seconds = time.perf_counter() - started
    ess = min(float(az.ess(idata, var_names=name)[name].min()) for name in names)
    return f"{seconds:.1f} s, {ess:,.0f}", ess / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=float)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--nutpie", action="store_true")
    args, options = parser.parse_args(), {"draws": DRAWS, "chains": CHAINS, "cores": 2}
    print("| Model | Seconds, ESS | Share of the rows in a draw | nutpie | Ratio of ESS a second |")
    for name in args.models:
        with pm.Model() as model:
            MODELS[name](int(args.rows), np.random.default_rng(0))
            names = [rv.name for rv in model.free_RVs if rv.name != "latent"]
            started, step = time.perf_counter(), tall.ConfidenceMH()
            idata = pm.sample(step=step, var_names=names, random_seed=1, quiet=True, **options)
        ours, rate = summary(idata, names, started)
        cells = [ours, f"{float(idata.sample_stats['rows_read'].mean()) / step.plan.rows:.4%}"]
        if args.nutpie and not model.discrete_value_vars:
            started, compiled = (
                time.perf_counter(),
                nutpie.compile_pymc_model(model, var_names=names),
            )
            idata = nutpie.sample(compiled, seed=1, progress_bar=False, **options)
            theirs, their_rate = summary(idata, names, started)
            cells += [theirs, f"{rate / their_rate:.0f}"]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
