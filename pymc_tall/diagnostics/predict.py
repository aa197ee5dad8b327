"""Summaries of predictions, for each row or averaged within groups."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array

from pymc_tall._compat import result_of
from pymc_tall.diagnostics.labels import group_codes, per_row, with_labels
from pymc_tall.diagnostics.simulation import Simulation
from pymc_tall.steps import arguments

_SUMMARY = pd.Index(["mean", "sd", "lower", "upper"], name="summary")


def predict(
    idata: Any,
    model: Any = None,
    *,
    var_names: Any = None,
    by: Any = None,
    weights: Any = None,
    prob: float = 0.94,
    summary: bool = True,
    draws: int | None = None,
    random_seed: int = 0,
    data: Any = None,
    progressbar: bool = True,
) -> Any:
    """Summarise the posterior predictive distribution for the rows that the model holds now.

    It never holds a number for each draw and row. Groups that the draws lack get their effects from
    the prior.

    Parameters
    ----------
    idata : DataTree or InferenceData
        A result of any sampler that holds all the model's free variables.
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing ``with`` block.
    var_names : str or list of str, optional
        Observed variables and Deterministics. By default, the observed variables.
    by : array, str or True, optional
        Average the rows within groups, in each draw. It is a label for each row, or the name of a
        column of them. True makes one group of all rows.
    weights : array or str, optional
        The weight of each row in those averages, as in post-stratification.
    prob : float, default 0.94
        The probability of the central interval.
    summary : bool, default True
        With False, return the draws of the averages, for contrasts and ArviZ's plots. It needs ``by``.
    draws : int, optional
        How many evenly spaced draws to use. By default all, or as many as give 400 million simulated
        values, but at least 200.
    random_seed : int, default 0
    data : dataframe or dict, optional
        The rows to use, in place of the model's ``pm.Data`` of the same names.
    progressbar : bool, default True

    Returns
    -------
    xarray.Dataset
        Each variable with a last dimension ``summary``: "mean", "sd", "lower" and "upper". With
        ``summary=False``, ArviZ's kind of result, with the draws in its ``predictions`` group.

    Warns
    -----
    TallWarning
        If the chains disagree, with an R-hat over 1.1.
    """
    prob = arguments.number("prob", prob, below=1)
    if by is None and (weights is not None or not summary):
        raise ValueError(
            "weights and summary=False need by. For one group of all rows, pass by=True."
        )
    data, by, weights = with_labels(model, data, by=by, weights=weights)
    simulation, found = Simulation(idata, model, data, draws, random_seed, progressbar), {}
    for name in simulation.names("var_names", var_names):
        simulator = simulation.open(name)
        axes, axis = simulation.axes(name, simulator.shape), int(np.argmax(simulator.shape))
        if by is None:
            values = np.concatenate(
                [_summary(x, prob) for x in simulation.by_rows(simulator, axis)]
            )
        else:
            axis = simulation.row_axis(simulator.shape, by)
            average, axes[axis] = _averaging(by, weights, simulator.shape[axis])
            rest = np.delete(simulator.shape, axis)
            each = simulation.by_draws(simulator, axis)
            values = np.array([(average @ x.reshape(len(x), -1)).reshape(-1, *rest) for x in each])
            values = _summary(values, prob) if summary else np.moveaxis(values, 0, -1)
        last = _SUMMARY if summary else pd.Index(simulation.kept, name="draw")
        array = xr.DataArray(np.moveaxis(values, 0, axis), [*axes, last])
        array.attrs = {"draws": len(simulation.kept), "prob": prob}
        found[name] = (
            array[0].drop_vars(axes[0].name)
            if by is None and not simulation.model[name].ndim
            else array
        )
    if summary:
        return xr.Dataset(found)
    groups = xr.Dataset(found).expand_dims(chain=[0]).transpose("chain", "draw", ...)
    return result_of({"predictions": groups})


def _summary(values: np.ndarray, prob: float) -> np.ndarray:
    """Summarise the first axis in a new last one. A sort is quicker than ``np.quantile``."""
    ordered = np.ascontiguousarray(np.moveaxis(values, 0, -1))
    ordered.sort()
    at = (len(values) - 1) * np.array([1 - prob, 1 + prob]) / 2
    below, above = ordered[..., np.floor(at).astype(int)], ordered[..., np.ceil(at).astype(int)]
    moments = np.stack([values.mean(axis=0), values.std(axis=0, ddof=1)], axis=-1)
    return np.concatenate([moments, below + at % 1 * (above - below)], axis=-1)


def _averaging(by: Any, weights: Any, n: int) -> tuple[csr_array, pd.Index]:
    """Return the matrix that takes rows to the weighted means of their groups, and their labels."""
    codes, labels = np.zeros(n, int), pd.Index(["all"], name="group")
    if by is not True:
        codes, labels = group_codes("by", by, n)
    w = np.ones(n) if weights is None else per_row("weights", weights, n) * 1.0
    if (is_bad := ~((w >= 0) & (w < np.inf))).any():
        raise ValueError(f"Row {is_bad.argmax()} of weights is {w[is_bad][0]}. Make it 0 or more.")
    if not (totals := np.bincount(codes, w)).all():
        raise ValueError(
            f"The weights of the group {labels[totals.argmin()]!r} are all 0. Drop it."
        )
    return csr_array((w / totals[codes], (codes, np.arange(n)))), labels
