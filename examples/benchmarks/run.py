"""Our steps beside their peers: python examples/benchmarks/run.py [WORK ...]

It takes about half an hour on two cores, prints a table, and saves the figures of
docs/benchmarks.md to the current folder. Every run has a process of its own.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import curves
import figures
import numpy as np
import peers
import workloads

import pymc_tall as tall

OURS = ["ConfidenceMH", "ExactMH"]
PLAN = {
    **{f"{n}x10": [*OURS, "nutpie"] for n in ("3e2", "1e3", "3e3", "1e4")},
    "1e5x10": [*OURS, "nutpie", "nutpie, estimate", "HMCECS", "BlackJAX SGLD", "Laplace"],
    "1e6x10": [*OURS, "nothing", "nutpie, estimate", "HMCECS", "BlackJAX SGLD", "Laplace"],
    "1e7x10": [*OURS, "nothing", "nutpie, estimate", "BlackJAX SGLD", "Laplace"],
    "1e6x100": [*OURS, "nutpie, estimate", "BlackJAX SGLD", "Laplace"],
    "flights": [*OURS, "nutpie, estimate", "nutpie centred low-rank, estimate", "Laplace"],
    **{work: ["ConfidenceMH", "nutpie low-rank, estimate"] for work in ("softmax", "ordinal")},
    **{work: ["ConfidenceMH"] for work in curves.CURVES},
    **{work: ["ConfidenceMH", "nutpie low-rank"] for work in ("power", "gompertz")},
}
CONVERGED = 400  # the least ESS of a peer that a ratio may rest on
TWIN_ROWS = 5000  # enough for a near-Gaussian posterior, whose shape more rows do not change


def fit(work: str, sampler: str) -> peers.Run:
    """Run one sampler in this process."""
    if sampler in ("HMCECS", "BlackJAX SGLD"):
        peer = peers.hmcecs if sampler == "HMCECS" else peers.blackjax_sgld
        return peer(*workloads.logistic_data(*workloads.shape_of(work)))
    model = workloads.model_of(work + "-centred" * ("centred" in sampler))
    if sampler.startswith("nutpie"):
        import nuts

        adaptation = "low_rank" if "low-rank" in sampler else "diag"
        if "estimate" not in sampler:  # on two cores, two chains give the ESS per second of four
            return nuts.real(model, adaptation, 2 if work in curves.CURVES else peers.CHAINS)
        twin = workloads.BY_ROWS[work][0](TWIN_ROWS) if work in workloads.BY_ROWS else None
        return nuts.estimate(model, adaptation, twin)
    if sampler == "nothing":
        return peers.nothing(model)
    if sampler == "Laplace":
        return peers.laplace(model)
    if sampler == "reference":
        return peers.ours(model, tall.ExactMH, draws=5000, seed=2)
    return peers.ours(model, getattr(tall, sampler))


def in_new_process(work: str, sampler: str) -> peers.Run:
    """Run one sampler in a new process."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        command = [sys.executable, __file__, work, "--only", sampler, "--result", str(result)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return pickle.loads(result.read_bytes())


def table(work: str, wanted: list[str] | None) -> dict[str, peers.Run]:
    """Run and print all samplers on one model."""
    truth = in_new_process(work, "reference")  # that also warms our cache
    samplers = [name for name in PLAN[work] if not wanted or name in wanted]
    runs = {sampler: in_new_process(work, sampler) for sampler in samplers}
    nutpies = [run for name, run in runs.items() if "nutpie" in name and run.ess >= CONVERGED]
    best = max((run.ess / run.seconds for run in nutpies), default=np.nan)
    for sampler, run in runs.items():
        errors = (
            ""
            if "estimate" in sampler or sampler == "nothing"
            else "{:.2f} sd, {:.0%}".format(*run.gaps(truth))
        )
        more = ", ".join(f"{name} {value:.3g}" for name, value in run.more.items())
        print(
            f"| {work} | {sampler} | {run.seconds:,.1f} | {run.ess:,.0f} | "
            f"{run.ess / run.seconds:,.2f} | {run.ess / run.seconds / best:,.2f} | {errors} | {more} |",
            flush=True,
        )
    return runs


def further_rows(small: dict[str, peers.Run], large: dict[str, peers.Run]) -> None:
    """Print the cost of a million more rows, from the runs at 10⁶ and 10⁷."""
    gradient = small["nutpie, estimate"].more["gradient"]
    for name in OURS:
        seconds = (large[name].seconds - small[name].seconds) / 9
        print(
            f"A further million rows, {name}: {seconds:.2f} s, {seconds / gradient:.1f} gradients"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", help=f"by default all of {[*PLAN]}")
    parser.add_argument("--samplers", nargs="*", help="by default all")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    parser.add_argument("--result", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        Path(args.result).write_bytes(pickle.dumps(fit(args.works[0], args.only)))
        return
    in_new_process("3e2x10", "nutpie")  # to warm its cache
    print("| Work | Sampler | Seconds | ESS | ESS/s | × nutpie | Errors of mean and sd | |")
    results = {work: table(work, args.samplers) for work in PLAN if work in (args.works or PLAN)}
    if {"1e6x10", "1e7x10"} <= set(results) and not args.samplers:
        further_rows(results["1e6x10"], results["1e7x10"])
    if {work for work in PLAN if work.endswith("x10")} <= set(results) and not args.samplers:
        figures.scaling(results, "scaling.png")
        figures.overlay(results["1e5x10"], "posteriors.png")


if __name__ == "__main__":
    main()
