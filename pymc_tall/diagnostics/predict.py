"""Summaries of predictions, for each row or averaged within groups."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array

from pymc_tall._compat import result_of
from pymc_tall.diagnostics.labels import group_codes, per_row, with_labels
from pymc_tall.diagnostics.simulation import WORK, Simulation
from pymc_tall.model.outcomes import expected, surviving
from pymc_tall.model.simulator import Simulator
from pymc_tall.steps import arguments

_SUMMARY = pd.Index(["mean", "sd", "lower", "upper"], name="summary")
# So many repeats give a variance to within a third. That share of it widens an interval by a tenth.
_REPEATS, _MOST_NOISE = 20, 0.25


def predict(
    idata: Any,
    model: Any = None,
    *,
    var_names: Any = None,
    by: Any = None,
    weights: Any = None,
    times: Any = None,
    prob: float = 0.94,
    summary: bool = True,
    draws: int | None = None,
    random_seed: int = 0,
    data: Any = None,
    progressbar: bool = True,
) -> Any:
    """Summarise the posterior predictive distribution for the rows that the model holds now.

    It never holds a number for each draw and row. Groups that the draws lack get their effects from
    the prior. Where rows are censored at limits of their own, it predicts the event itself.

    Parameters
    ----------
    idata : DataTree or InferenceData
        A result of any sampler that holds the model's free variables, but for latent ones.
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing ``with`` block.
    var_names : str or list of str, optional
        Observed variables and Deterministics. By default, the observed variables.
    by : array, str, list of str or True, optional
        Average the rows within groups, in each draw. It is a label for each row, or the names of
        columns of them, each of which becomes a dimension. True makes one group of all rows.
    weights : array, str or float, optional
        The size of the population that each row stands for, as in post-stratification. The averages
        are then of the rows' expected outcomes, with no noise of single outcomes.
    times : array, optional
        Give the probability that the outcome exceeds each of these: its survival curve.
    prob : float, default 0.94
        The probability of the central interval.
    summary : bool, default True
        With False, return the draws of the averages, for contrasts and ArviZ's plots. It needs ``by``.
    draws : int, optional
        How many evenly spaced draws to use. By default all, or as many as give up to 400 million
        simulated values, but at least 200.
    random_seed : int, default 0
    data : dataframe or dict, optional
        The rows to use, in place of the model's ``pm.Data`` of the same names. With Bambi, a new
        table, which needs no outcome.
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
    simulation = Simulation(idata, model, data, draws, random_seed, progressbar, has_outcome=False)
    names = simulation.names("var_names", var_names)
    outcomes = [rv.name for rv in simulation.model.observed_RVs]
    curve = None
    if times is not None:
        if set(names) - set(outcomes):
            raise ValueError(
                f"With times=, var_names must be among the observed variables {outcomes}."
            )
        curve = partial(surviving, times=(times := np.ravel(times).astype(float)))
    simulators, found = [simulation.open(name, curve) for name in names], {}
    simulation.choose_draws(simulators)
    for name, simulator in zip(names, simulators):
        axes, shape = simulation.axes(name, simulator.shape), simulator.shape
        if curve:
            axes[-1], shape = pd.Index(times, name="time"), shape[:-1]
        if by is None:
            chunks = simulation.by_rows(simulator, axis := int(np.argmax(shape)))
            values = np.concatenate([_summary(x, prob) for x in chunks])
        else:
            axis = simulation.row_axis(shape, by)
            average, axes[axis] = _averaging(by, weights, shape[axis])
            is_expected = weights is not None and name in outcomes and not curve
            values = (_expected if is_expected else _averages)(simulation, simulator, axis, average)
            values = _summary(values, prob) if summary else np.moveaxis(values, 0, -1)
        axes.append(_SUMMARY if summary else pd.Index(simulation.kept, name="draw"))
        array = _labelled(np.moveaxis(values, 0, axis), axes)
        array.attrs = {"draws": len(simulation.kept), "prob": prob}
        is_scalar = by is None and not simulation.model[name].ndim
        found[name] = array[0].drop_vars(axes[0].name) if is_scalar else array
    if summary:
        return xr.Dataset(found)
    groups = xr.Dataset(found).expand_dims(chain=[0]).transpose("chain", "draw", ...)
    return result_of({"predictions": groups})


def _averages(
    simulation: Simulation, simulator: Simulator, axis: int, average: csr_array, repeats: int = 0
) -> np.ndarray:
    """Return the mean of each group in each draw."""
    each = simulation.by_draws(simulator, axis, repeats)
    return np.array([(average @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:]) for x in each])


def _expected(
    simulation: Simulation, plain: Simulator, axis: int, average: csr_array
) -> np.ndarray:
    """Average the expected outcomes. Repeats of one draw show whether any noise is left in them."""
    replicates = int(max(WORK / 2 / np.prod(plain.shape) / len(simulation.kept), 1))
    simulator = simulation.open(plain.name, partial(expected, replicates=replicates))
    values, repeats = np.split(
        _averages(simulation, simulator, axis, average, _REPEATS), [-_REPEATS]
    )
    if not ((repeats - repeats[0]).var(axis=0) <= _MOST_NOISE * values.var(axis=0)).all():
        raise ValueError(
            f"With weights=, the averages are of expected outcomes. PyMC has no formula for that of "
            f"{plain.name!r}, and simulation is too noisy. Name a Deterministic in var_names, such "
            "as its mean or the probabilities of its categories."
        )
    return values


def _labelled(values: np.ndarray, axes: list[pd.Index]) -> xr.DataArray:
    """Each level of a MultiIndex becomes a dimension. Pairs of labels that no row has are NaN."""
    for k, axis in enumerate(axes):
        if isinstance(axis, pd.MultiIndex):
            rest = np.moveaxis(values, k, 0)
            full = np.full((*axis.levshape, *rest.shape[1:]), np.nan)
            full[tuple(axis.codes)] = rest
            return xr.DataArray(full, [*axis.levels, *axes[:k], *axes[k + 1 :]])
    return xr.DataArray(values, axes)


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
    weights = np.full(n, 1 if weights is None else weights) if not np.ndim(weights) else weights
    w = per_row("weights", weights, n) * 1.0
    if (is_bad := ~((w >= 0) & (w < np.inf))).any():
        raise ValueError(f"Row {is_bad.argmax()} of weights is {w[is_bad][0]}. Make it 0 or more.")
    if not (totals := np.bincount(codes, w)).all():
        raise ValueError(
            f"The weights of the group {labels[totals.argmin()]!r} are all 0. Drop it."
        )
    return csr_array((w / totals[codes], (codes, np.arange(n)))), labels
