"""Draw the latent values that a result has left out, for whatever needs them after all."""

from collections.abc import Collection
from typing import Any

import numpy as np
import xarray as xr

from pymc_tall._compat import group, without_named_dims
from pymc_tall._provenance import LATENT
from pymc_tall._streams import stream
from pymc_tall.diagnostics import belonging
from pymc_tall.diagnostics.draws import Draws, in_pymc
from pymc_tall.kernels.density import quietly
from pymc_tall.model.graph.facts import Graph

_HELD, _FEWEST_DRAWS = 2**26, 100  # latent values of all draws: 0.5 GB; and what an interval needs


def by_row(idata: Any, model: Any) -> list:
    """Return the value variables that the fit has found to be latent in single rows."""
    lines = idata["posterior"].attrs.get(LATENT, "").split("\n")
    return [var for var in model.value_vars if f"{var.name} by row" in lines]


def holds_fitted_rows(idata: Any, model: Any) -> bool:
    """Say whether the result shows that the model still has the rows of the fit."""
    try:
        belonging.check_rows(Draws(idata, model, None, slice(None)), None)
    except ValueError:
        return False
    return bool(group(idata, "observed_data"))


def restored(
    idata: Any, given: Any, most: int, seed: int, skipped: Collection = ()
) -> tuple[Any, slice, Any]:
    """Do ``in_pymc``, with all latent variables but the ``skipped``. Memory may allow fewer draws."""
    model, kept, posterior = found = in_pymc(idata, given, most)
    lacking = [rv for rv in model.free_RVs if rv.name not in posterior]
    if not (lacking := [rv for rv in lacking if model.rvs_to_values[rv] not in skipped]):
        return found
    if not holds_fitted_rows(idata, model):
        raise ValueError(
            f"The posterior lacks the model's free variables {[rv.name for rv in lacking]}. Keep them "
            "in var_names, or pass the model that was sampled, with the rows that it had then."
        )
    size = sum(map(Graph({}).size, without_named_dims(lacking)))
    most = min(most, max(_HELD // size, _FEWEST_DRAWS))
    _, kept, posterior = in_pymc(idata, given, most)
    fit = Draws.of(idata, given, None, most, allow_discrete=True)
    draw, rng = fit.reader.latent_draws(lacking), stream(seed, "latent values")
    with quietly():
        draws = [draw(theta, rng) for theta in fit.flat]
    posterior = xr.Dataset(dict(posterior.data_vars), posterior.coords)
    for rv in lacking:
        values = np.array([each.pop(0) for each in draws])
        dims = model.named_vars_to_dims.get(rv.name) or [None] * rv.ndim
        dims = [dim or f"{rv.name}_dim_{k}" for k, dim in enumerate(dims)]
        values = values.reshape(*fit.thetas.shape[:2], *values.shape[1:])
        posterior[rv.name] = ("chain", "draw", *dims), values
        posterior.coords.update({d: list(model.coords[d]) for d in dims if model.coords.get(d)})
    return model, kept, posterior
