"""Put samplers' costs and answers side by side."""

from collections.abc import Mapping
from typing import Any

import arviz as az
import numpy as np
import pandas as pd

from pymc_tall._compat import as_groups, group
from pymc_tall._errors import warn
from pymc_tall.diagnostics.costs import rows_read, stat_mean, total_rows
from pymc_tall.diagnostics.flat import entry_names

_FEWEST_EFFECTIVE, _LARGEST_R_HAT = 400, 1.01  # the usual checks (Vehtari et al. 2021)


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
        - ``mean_error_mcse``, ``sd_error_mcse``: their Monte Carlo standard errors, from both fits.
          The largest of many gaps can be 3 or 4 of these by chance.
        - ``mean_error_in``, ``sd_error_in``: the parameters that have them.
        - ``r_hat``: the largest; and ``divergences``.

    Warns
    -----
    TallWarning
        If the reference has an ESS under 400, an R-hat over 1.01 or a divergence.
    """
    if not isinstance(results, Mapping) or not results:
        raise ValueError('compare takes a dict of results by name, such as {"NUTS": idata}.')
    if unknown := set(seconds or ()) - set(results):
        raise ValueError(f"seconds names {sorted(unknown)}, which are not among the results.")
    results = {name: as_groups(result) for name, result in results.items()}
    posteriors = [idata["posterior"] for idata in results.values()]
    shared = [name for name in posteriors[0].data_vars if all(name in p for p in posteriors)]
    if not shared or not set(var_names or ()) <= set(shared):
        raise ValueError(f"The results have only the variables {shared} in common.")
    draws = [_scalars(posterior, var_names or shared) for posterior in posteriors]
    if len({len(x) for x in draws}) > 1:
        raise ValueError("The results' variables differ in shape, so they are not of one model.")
    varies = np.ptp(draws[0], axis=(1, 2)) > 0  # leave out constants, such as a triangle's zeros
    names = np.array(_names(posteriors[0], var_names or shared))[varies]

    table = {}
    for k, ((name, idata), x) in enumerate(zip(results.items(), draws)):
        x, setup, rows = x[varies], stat_mean(idata, "setup_seconds"), rows_read(idata)
        ess = min(float(az.ess(scalar)) if np.ptp(scalar) else 1.0 for scalar in x)
        sampling = idata["posterior"].attrs.get("sampling_time", np.nan)
        total = (seconds or {}).get(name, setup + sampling)
        stats = group(idata, "sample_stats")
        in_set_up = stat_mean(idata, "setup_passes") * total_rows(idata)
        table[name] = {
            "seconds": total,
            "setup_seconds": setup,
            "ess": ess,
            "ess_per_second": ess / total,
            "rows_per_ess": np.nan if rows is None else (rows.sum() + in_set_up) / ess,
            **_errors(x, draws[0][varies], names, is_reference=k == 0),
            "r_hat": np.max([_r_hat(scalar) for scalar in x]),
            "divergences": float(stats["diverging"].sum()) if "diverging" in stats else np.nan,
        }
    name, first = next(iter(table.items()))
    if (
        first["ess"] < _FEWEST_EFFECTIVE
        or first["r_hat"] > _LARGEST_R_HAT
        or first["divergences"] > 0
    ):
        diverged = f", and {first['divergences']:.0f} divergences" * bool(first["divergences"])
        warn(
            f"The reference {name!r} has an ESS of {first['ess']:.0f} and an R-hat of "
            f"{first['r_hat']:.2f}{diverged}, so the errors in this table may be its own. Run it "
            "for longer, or put another fit first."
        )
    return pd.DataFrame.from_dict(table, orient="index")


def _errors(x: np.ndarray, reference: np.ndarray, names: np.ndarray, is_reference: bool) -> dict:
    """Return the worst gaps of the means and of the sds, in the reference's sds."""
    sd, columns, notes = reference.std(axis=(1, 2)), {}, {}
    shift = x.mean(axis=(1, 2)) - reference.mean(axis=(1, 2))
    for method, difference, mcse in [
        ("mean", shift, _mcse_of_mean),
        ("sd", x.std(axis=(1, 2)) - sd, _mcse_of_sd),
    ]:
        gaps = np.abs(difference) / sd
        k = gaps.argmax()
        errors = [mcse(y[k]) for y in (x, reference)]
        columns[f"{method}_error"] = gaps[k]
        notes[f"{method}_error_mcse"] = np.nan if is_reference else np.linalg.norm(errors) / sd[k]
        notes[f"{method}_error_in"] = "" if is_reference else str(names[k])
    return columns | notes


def _mcse_of_mean(scalar: np.ndarray) -> float:
    return (
        float(scalar.std(ddof=1) / az.ess(scalar, method="mean") ** 0.5) if np.ptp(scalar) else 0.0
    )


def _mcse_of_sd(scalar: np.ndarray) -> float:
    """By the delta method, from the variance's. ``az.mcse`` fails on ArviZ 0.23 with NumPy 2.4."""
    of_variance = _mcse_of_mean((scalar - scalar.mean()) ** 2)
    return of_variance and of_variance / (2 * scalar.std())


def _r_hat(scalar: np.ndarray) -> float:
    if not np.ptp(scalar):
        return np.inf
    return float(az.rhat(scalar)) if len(scalar) > 1 else np.nan


def _scalars(posterior: Any, names: list[str]) -> np.ndarray:
    """Return the draws as (scalar, chain, draw)."""
    blocks = [posterior[name].transpose(..., "chain", "draw").values for name in names]
    return np.concatenate([block.reshape(-1, *block.shape[-2:]) for block in blocks], dtype=float)


def _names(posterior: Any, names: list[str]) -> list[str]:
    """Return the names of ``_scalars``, such as "beta[hour]"."""
    found = []
    for name in names:
        x = posterior[name].transpose(..., "chain", "draw")
        found += entry_names(name, [x[dim].values for dim in x.dims[:-2]])
    return found
