"""Minimum bulk ESS per second of ConfidenceMH and of nutpie, on logistic regression.

    python examples/benchmarks/against_nutpie.py [--rows 1000000]

Both run 4 chains on 2 cores with their default settings. The clock runs from building the step, or
compiling the model, to the returned result. Each run has a process of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import pymc as pm
from workloads import draws_of, least_ess, logistic

import pymc_tall as tall


def fit(sampler: str, rows: int) -> dict:
    """Time one sampler in this process."""
    model = logistic(rows)
    started = time.perf_counter()
    if sampler == "nutpie":
        import nutpie

        compiled = nutpie.compile_pymc_model(model)
        idata = nutpie.sample(compiled, chains=4, cores=2, seed=1, progress_bar=False)
    else:
        with model:
            step = getattr(tall, sampler)()
            idata = pm.sample(step=step, chains=4, cores=2, random_seed=1, progressbar=False)
    seconds = time.perf_counter() - started
    draws = draws_of(idata, model)
    return {
        "seconds": seconds,
        "ess": least_ess(draws),
        "mean": draws.mean((0, 1)).tolist(),
        "sd": draws.std((0, 1)).tolist(),
    }


def in_new_process(sampler: str, rows: int, cache: str | None = None) -> dict:
    """Time one sampler in a new process, with its compiled code in ``cache`` if that is given."""
    env = dict(os.environ)
    if cache:
        env |= {"NUMBA_CACHE_DIR": cache, "PYTENSOR_FLAGS": f"base_compiledir={cache}"}
    command = [sys.executable, __file__, "--rows", str(rows), "--only", sampler]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", help="run this sampler alone, and print JSON")
    args = parser.parse_args()
    if args.only:
        print(json.dumps(fit(args.only, args.rows)))
        return
    with tempfile.TemporaryDirectory() as cache:
        runs = {
            f"ConfidenceMH, {state} cache": in_new_process("ConfidenceMH", args.rows, cache)
            for state in ("cold", "warm")
        }
    peer = runs["nutpie"] = in_new_process("nutpie", args.rows)
    print(f"{'':26}{'seconds':>8}{'ESS':>7}{'ESS/s':>9}{'× nutpie':>10}  largest gap to nutpie")
    for name, run in runs.items():
        rate = run["ess"] / run["seconds"]
        mean = np.abs(np.subtract(run["mean"], peer["mean"]) / peer["sd"]).max()
        sd = np.abs(np.divide(run["sd"], peer["sd"]) - 1).max()
        print(
            f"{name:26}{run['seconds']:8.1f}{run['ess']:7.0f}{rate:9.1f}"
            f"{rate * peer['seconds'] / peer['ess']:10.1f}  mean {mean:.2f} sd, sd {sd:.1%}"
        )


if __name__ == "__main__":
    main()
