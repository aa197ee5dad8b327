"""The wait for the compilers, beside nutpie's: python examples/benchmarks/first_fit.py

Every run is a process of its own. A first fit has empty caches. A new model has our kernels cached,
and PyTensor's cache empty. nutpie's figure is its compilation alone, before it makes any draw.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import grouped
import nutpie
import pymc as pm
import workloads

import pymc_tall as tall

WORKS = ["1e5x10", "flights", "course_ratings"]


def seconds(work: str, sampler: str) -> tuple[float, float]:
    """Return the seconds until sampling starts, and until 4 chains have made 1,000 draws each."""
    if work in grouped.MODELS:
        with pm.Model() as model:
            grouped.MODELS[work](1)
    else:
        model = workloads.model_of(work)
    started = time.perf_counter()
    if sampler == "nutpie":
        nutpie.compile_pymc_model(model)
        return time.perf_counter() - started, float("nan")
    step = tall.ConfidenceMH(model=model)
    set_up = time.perf_counter() - started
    pm.sample(step=step, model=model, chains=4, cores=2, compute_convergence_checks=False)
    return set_up, time.perf_counter() - started


def in_new_process(work: str, sampler: str, kernels: str) -> list[float]:
    """Run ``seconds`` with numba's cache in the folder ``kernels``, and PyTensor's empty."""
    with tempfile.TemporaryDirectory() as graphs:
        caches = {"NUMBA_CACHE_DIR": kernels, "PYTENSOR_FLAGS": f"base_compiledir={graphs}"}
        command = [sys.executable, __file__, work, "--only", sampler]
        done = subprocess.run(command, env=os.environ | caches, capture_output=True, check=True)
    return [float(word) for word in done.stdout.split()[-2:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=WORKS, help=f"by default {WORKS}")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        print(*seconds(args.works[0], args.only))
        return
    print("| Work | First fit, whole | New model, set-up | New model, whole | nutpie compiles |")
    for work in args.works:
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
            first, again = (in_new_process(work, "ConfidenceMH", ours) for _ in range(2))
            times = first[1], *again, in_new_process(work, "nutpie", theirs)[0]
        print(f"| {work} |", *(f"{x:.1f} s |" for x in times), flush=True)


if __name__ == "__main__":
    main()
