"""Logistic regression on memmaps of 10⁷ and 10⁸ rows × 10, through data=.

    python examples/benchmarks/beyond_memory.py

It writes 8.8 GB to a temporary folder. The peer is the time that NumPy needs for one gradient.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import peers
import pymc as pm
import workloads
from scipy.special import expit

import pymc_tall as tall

BLOCK = 10**6


def write(folder: Path, n: int) -> dict[str, np.memmap]:
    """Write the rows a block at a time, and map them."""
    with open(folder / "x", "wb") as x_file, open(folder / "y", "wb") as y_file:
        for seed in range(n // BLOCK):
            x, y = workloads.logistic_data(BLOCK, 10, seed)
            x.tofile(x_file)
            y.tofile(y_file)
    x, y = np.memmap(folder / "x", float, "r", shape=(n, 10)), np.memmap(folder / "y", int, "r")
    return {"x": x, "y_data": y}


def gradient(folder: Path, n: int, beta: np.ndarray) -> np.ndarray:
    """Return the log posterior's gradient, by plain NumPy."""
    total = -beta / workloads.PRIOR_SD**2
    with open(folder / "x", "rb") as x_file, open(folder / "y", "rb") as y_file:
        for _ in range(n // BLOCK):
            x = np.fromfile(x_file, float, 10 * BLOCK).reshape(-1, 10)
            total += (np.fromfile(y_file, int, BLOCK) - expit(x @ beta)) @ x
    return total


def fit(folder: Path, n: int) -> None:
    """Fit the first n rows, and print what it took."""
    data, model = write(folder, n), workloads.logistic_model(*workloads.logistic_data(20, 10))
    started = time.perf_counter()
    with model, peers.peak_memory() as peak:
        step = tall.ConfidenceMH(data=data)
        options = {"chains": 4, "cores": 2, "progressbar": False, "discard_tuned_samples": False}
        idata = pm.sample(step=step, random_seed=1, quiet=True, **options)
    run = peers.Run.of(started, peers.draws_of(idata, model))
    stats = idata.sample_stats, idata.warmup_sample_stats
    passes = step.plan.passes + sum(int(group["full_passes"].sum()) for group in stats)
    started = time.perf_counter()
    error = np.cov(idata.posterior["beta"].values.reshape(-1, 10).T) @ gradient(folder, n, run.mean)
    print(
        f"{n:,} rows: {run.seconds:.0f} s, {passes:.1f} passes, ESS {run.ess:.0f}, largest process "
        f"{max(peak) / 1e9:.2f} GB, mean within {np.abs(error / run.sd).max():.2f} sd of the mode. "
        f"One gradient by NumPy: {time.perf_counter() - started:.1f} s.",
        flush=True,
    )


if __name__ == "__main__":
    for rows in (10**7, 3 * 10**7, 10**8):
        with tempfile.TemporaryDirectory() as scratch:
            fit(Path(scratch), rows)
