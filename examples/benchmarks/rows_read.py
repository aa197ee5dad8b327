"""The rows that a draw reads, as logistic regression with 10 coefficients grows.

python examples/benchmarks/rows_read.py
"""

import numpy as np
import pymc as pm
from workloads import logistic

import pymc_tall as tall

if __name__ == "__main__":
    for n in (10**5, 10**6, 10**7):
        for method in (tall.ConfidenceMH, tall.ExactMH):
            with logistic(n):
                idata = pm.sample(
                    step=method(), chains=4, cores=2, random_seed=1, progressbar=False
                )
            rows = idata.sample_stats["rows_read"].values
            print(
                f"{n:>10,} rows, {method.__name__:12}: median {np.median(rows):.0f}, "
                f"mean {rows.mean():.1f} ({rows.mean() / n:.4%})"
            )
