"""Put samplers' costs and answers side by side."""

from collections.abc import Mapping
from typing import Any

import arviz as az
import numpy as np
import pandas as pd


def compare(
    results: Mapping[str, Any],
    *,
    var_names: list[str] | None = None,
    seconds: Mapping[str, float] | None = None,
) -> pd.DataFrame:
    """Compare fits of one model by different samplers. The first is the reference.

    Parameters
    ----------
    results : dict of str to DataTree or InferenceData
        The fits, by name.
    var_names : list of str, optional
        The variables to compare. By default, all that every fit has.
    seconds : dict of str to float, optional
        Your own timings, for any of the fits. They replace the recorded ones. PyMC does not record
        the time that NUTS spends compiling.

    Returns
    -------
    pandas.DataFrame
        A row for each fit, with these columns. What a result does not record is NaN.

        - ``seconds``: set-up, tuning and sampling. ``setup_seconds`` is the first part.
        - ``ess``: the smallest bulk ESS; and ``ess_per_second``.
        - ``rows_per_ess``: the rows that set-up and the kept draws read, over ``ess``. NUTS
          reads all rows at each leapfrog step.
        - ``mean_error``: the largest gap to the reference's mean, in its sds.
        - ``sd_error``: the largest relative gap to its sd.

        Both errors include Monte Carlo noise: at an ESS of 1,000, expect up to 0.1 and 0.07.
    """
    if not isinstance(results, Mapping) or not results:
        raise ValueError('compare takes a dict of results by name, such as {"NUTS": idata}.')
    if unknown := set(seconds or ()) - set(results):
        raise ValueError(f"seconds names {sorted(unknown)}, which are not among the results.")
    posteriors = [idata["posterior"] for idata in results.values()]
    shared = [name for name in posteriors[0].data_vars if all(name in p for p in posteriors)]
    if not shared or not set(var_names or ()) <= set(shared):
        raise ValueError(f"The results have only the variables {shared} in common.")
    draws = [_scalars(posterior, var_names or shared) for posterior in posteriors]
    if len({len(x) for x in draws}) > 1:
        raise ValueError("The results' variables differ in shape, so they are not of one model.")
    varies = np.ptp(draws[0], axis=(1, 2)) > 0  # leave out constants, such as a triangle's zeros
    mean, sd = draws[0][varies].mean(axis=(1, 2)), draws[0][varies].std(axis=(1, 2))

    table = {}
    for (name, idata), x in zip(results.items(), draws):
        x, (setup, sampling, rows) = x[varies], _costs(idata)
        ess = min(float(az.ess(scalar)) if np.ptp(scalar) else 1.0 for scalar in x)
        total = (seconds or {}).get(name, setup + sampling)
        table[name] = {
            "seconds": total,
            "setup_seconds": setup,
            "ess": ess,
            "ess_per_second": ess / total,
            "rows_per_ess": rows / ess,
            "mean_error": np.abs((x.mean(axis=(1, 2)) - mean) / sd).max(),
            "sd_error": np.abs(x.std(axis=(1, 2)) / sd - 1).max(),
        }
    return pd.DataFrame.from_dict(table, orient="index")


def _scalars(posterior: Any, names: list[str]) -> np.ndarray:
    """Return the draws as (scalar, chain, draw)."""
    blocks = [posterior[name].transpose(..., "chain", "draw").values for name in names]
    return np.concatenate([block.reshape(-1, *block.shape[-2:]) for block in blocks], dtype=float)


def _costs(idata: Any) -> tuple[float, float, float]:
    """Return the seconds of set-up and of sampling, and the rows that were read."""
    stats, observed = getattr(idata, "sample_stats", {}), getattr(idata, "observed_data", None)

    def mean(name: str) -> float:
        return float(stats[name].mean()) if name in stats else 0.0

    rows = np.nan
    if "rows_read" in stats:
        rows = float(stats["rows_read"].sum()) + mean("setup_passes") * mean("total_rows")
    elif "n_steps" in stats and observed:
        n = sum(max(var.shape, default=1) for var in observed.data_vars.values())
        rows = float(stats["n_steps"].sum()) * n
    return mean("setup_seconds"), idata["posterior"].attrs.get("sampling_time", np.nan), rows
