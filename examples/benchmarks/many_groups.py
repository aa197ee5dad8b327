"""Groups, fields and blocks beside nutpie: python examples/benchmarks/many_groups.py [MODEL ...]

A name may also be "groups", "fields" or "blocks". Every run is one chain in a process of its own, on
one core, and two go on at once. At full size nutpie takes hours, so see --share and --limit.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import grouped
import numpy as np
import nutpie
import nuts
import pymc as pm
import structured

import pymc_tall as tall

SETS = {"groups": grouped.MODELS, "fields": structured.FIELDS, "blocks": structured.BLOCKS}
MODELS = grouped.MODELS | structured.FIELDS | structured.BLOCKS
# nutpie's two adaptations; its default on the model's other form, centred or not; and an estimate.
PEERS = ["diag", "low_rank", "other_form", "estimate"]
TWIN = 0.01  # of the rows: enough for the shape of a posterior of few parameters
ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("NUMBA", "OMP", "OPENBLAS", "MKL")}


def fit(name: str, sampler: str, share: float, draws: int) -> tuple[float, float, float]:
    """Return the seconds, the smallest bulk ESS over all free variables, and the gradients a draw."""
    with pm.Model() as model:
        (structured.OTHER_FORMS if sampler == "other_form" else MODELS)[name](share)
    if sampler == "estimate":  # the gradients of a run on few rows, at the time of one on all rows
        with pm.Model() as twin:
            MODELS[name](share * TWIN)
        started = time.perf_counter()
        compiled = nutpie.compile_pymc_model(twin)
        seconds = time.perf_counter() - started
        idata = nutpie.sample(compiled, draws=draws, chains=1, seed=1, progress_bar=False)
        steps = [
            idata[group]["n_steps"].values for group in ("warmup_sample_stats", "sample_stats")
        ]
        ess = az.ess(idata, var_names=(names := [rv.name for rv in twin.free_RVs]))
        seconds += sum(map(np.sum, steps)) * nuts.gradient_time(model)
        return float(seconds), min(float(ess[name].min()) for name in names), float(steps[1].mean())
    names, started = [rv.name for rv in model.free_RVs], time.perf_counter()
    if sampler == "ConfidenceMH":
        quiet = {"progressbar": False, "compute_convergence_checks": False, "var_names": names}
        with model:
            idata = pm.sample(
                draws, step=tall.ConfidenceMH(), chains=1, cores=1, random_seed=1, **quiet
            )
    else:
        compiled = nutpie.compile_pymc_model(model, var_names=names)
        adaptation = sampler.replace("other_form", "diag")
        idata = nutpie.sample(
            compiled,
            draws=draws,
            chains=1,
            cores=1,
            seed=1,
            adaptation=adaptation,
            progress_bar=False,
        )
    seconds = time.perf_counter() - started
    ess = az.ess(idata, var_names=names)
    smallest = min(float(ess[name].min()) for name in names)
    return seconds, smallest, float(idata["sample_stats"]["n_steps"].mean())


def run(name: str, sampler: str, args: argparse.Namespace) -> tuple[str, float]:
    """Return a cell of the table, and the ESS per second."""
    if sampler == "other_form" and name not in structured.OTHER_FORMS:
        return "", np.nan
    options = ["--only", sampler, "--share", str(args.share), "--draws", str(args.draws)]
    try:
        output = subprocess.check_output(
            [sys.executable, __file__, name, *options],
            stderr=subprocess.DEVNULL, timeout=args.limit, env=os.environ | ONE_THREAD,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        return f"over {args.limit:.0f} s", np.nan
    except subprocess.CalledProcessError:
        return "failed", np.nan
    seconds, ess, steps = json.loads(output)
    return f"{seconds:.0f} s, {ess:,.0f}, {steps:.0f}", ess / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["groups"], help=f"{[*SETS, *MODELS]}")
    parser.add_argument("--peers", nargs="*", default=PEERS[:2], choices=PEERS)
    parser.add_argument("--share", type=float, default=1, help="of each model's rows")
    parser.add_argument("--draws", type=int, default=1000, help="in each chain")
    parser.add_argument(
        "--limit", type=float, default=1200, help="seconds, after which a run is ended"
    )
    parser.add_argument("--only", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        print(json.dumps(fit(args.models[0], args.only, args.share, args.draws)))
        return
    names = [name for given in args.models for name in SETS.get(given, [given])]
    samplers, ratios, pool = ["ConfidenceMH", *args.peers], [], ThreadPoolExecutor(2)
    runs = {name: [pool.submit(run, name, s, args) for s in samplers] for name in names}
    print("Each cell has the seconds, the ESS and the gradients a draw.")
    print(f"| Model | {' | '.join(samplers)} | × the best peer |")
    for name in names:
        cells, rates = zip(*(future.result() for future in runs[name]))
        ratios.append(rates[0] / np.fmax.reduce([np.nan, *rates[1:]]))
        print(f"| `{name}` | {' | '.join(cells)} | {ratios[-1]:.1f} |", flush=True)
    print(f"Geometric mean, where nutpie finished: {np.exp(np.nanmean(np.log(ratios))):.1f}")


if __name__ == "__main__":
    main()
