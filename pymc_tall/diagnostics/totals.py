"""Each draw's log-likelihood, summed over the rows."""

import sys
from typing import Any

import xarray as xr

from pymc_tall.diagnostics.belonging import checked_split
from pymc_tall.diagnostics.draws import Draws


def total_log_likelihood(idata: Any, model: Any = None, *, data: Any = None) -> xr.Dataset:
    """Return each draw's log-likelihood, summed over the rows.

    That is all that ``az.psense_summary`` needs. ``pm.compute_log_likelihood`` would hold a number
    for each draw and row. Do not give these totals to ``az.loo``: use `loo`.

    Parameters
    ----------
    idata : DataTree or InferenceData
        A result of any sampler that holds all the model's free variables.
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing ``with`` block.
    data : dataframe or dict, optional
        The real rows, if the step was given ``data``.

    Returns
    -------
    xarray.Dataset
        A (chain, draw) array for each observed variable, and each Potential over many rows.

    Raises
    ------
    ValueError
        If the draws are not from this model and these rows.
    """
    fit = Draws.of(idata, model, data, sys.maxsize, allow_discrete=True)
    split = checked_split(fit)
    names = [term.name for term in split.terms] + [rv.name for rv in fit.model.observed_RVs]
    totals = {name: fit.reader.row_free_part(name, fit.flat) for name in dict.fromkeys(names)}
    for term in split.terms:
        totals[term.name] += term.totals(split.coefficients(fit.flat))
    for name in totals:
        totals[name] += sum(
            logps.sum(axis=1) for _, logps in fit.reader.long_blocks(name, fit.flat)
        )
    dims, shape = ("chain", "draw"), fit.thetas.shape[:2]
    coords = {dim: fit.idata["posterior"][dim].values for dim in dims}
    return xr.Dataset({name: (dims, x.reshape(shape)) for name, x in totals.items()}, coords)
