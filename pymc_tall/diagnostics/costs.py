"""What a result says of its cost, whichever sampler made it."""

from typing import Any

import numpy as np

from pymc_tall._compat import group


def stat_mean(idata: Any, name: str) -> float:
    """Return the mean of a sampler stat, or 0 if there is none."""
    stats = group(idata, "sample_stats")
    return float(stats[name].mean()) if name in stats else 0.0


def total_rows(idata: Any) -> int:
    """Return the rows of the model, or 0 if the result does not tell."""
    counted = sum(max(x.shape, default=1) for x in group(idata, "observed_data").values())
    return round(stat_mean(idata, "total_rows")) or counted


def rows_read(idata: Any) -> np.ndarray | None:
    """Return the rows that each draw read. NUTS reads all rows at each leapfrog step."""
    stats = group(idata, "sample_stats")
    if "rows_read" in stats:
        return stats["rows_read"].values.ravel()
    if "n_steps" in stats and (n := total_rows(idata)):
        return stats["n_steps"].values.ravel().astype(float) * n
    return None
