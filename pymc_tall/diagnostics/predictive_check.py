"""Predictive checks: statistics of replicated data, and each row's rank among its replicates."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_tall._compat import result_of
from pymc_tall.diagnostics.labels import group_codes, with_labels
from pymc_tall.diagnostics.plots import plot_check
from pymc_tall.diagnostics.simulation import Simulation
from pymc_tall.steps import arguments

_BUILT_IN = "mean", "sd", "min", "max"


@dataclass(frozen=True)
class PredictiveCheck:
    """The result of `predictive_check`. Print it, or call its ``plot()``, which returns the axes.

    Attributes
    ----------
    table : pandas.DataFrame
        For each statistic and group: the ``observed`` value; the ``mean`` of the replicates, and their
        central interval from ``lower`` to ``upper``; and ``p``, the share of them that lie above the
        observed value, where ties count half. The group "all" is all rows.
    pit : xarray.DataArray
        The probability integral transform: each observed value's rank among its replicates, from 0
        to 1, with ties broken at random. It is uniform if the model is right.
    idata : DataTree or InferenceData
        The statistics, in the groups ``posterior_predictive`` and ``observed_data``.
    """

    table: pd.DataFrame
    pit: xr.DataArray
    idata: Any

    def __repr__(self) -> str:
        return repr(self.table)

    def plot(self) -> Any:
        """Plot each statistic beside the interval of its replicates, and the histogram of the PIT."""
        return plot_check(self.table, self.pit.values)


def predictive_check(
    idata: Any,
    model: Any = None,
    *,
    var_name: str | None = None,
    by: Any = None,
    statistics: Mapping[str, Callable[[np.ndarray], float]] | None = None,
    prob: float = 0.94,
    draws: int | None = None,
    random_seed: int = 0,
    data: Any = None,
    progressbar: bool = True,
) -> PredictiveCheck:
    """Compare the observed rows with replicates from the posterior predictive distribution.

    It never holds a number for each draw and row.

    Parameters
    ----------
    idata : DataTree or InferenceData
        A result of any sampler that holds all the model's free variables.
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing ``with`` block.
    var_name : str, optional
        The observed variable, if the model has several.
    by : array or str, optional
        Also check within groups. It is a label for each row, or the name of a column of them.
    statistics : dict, optional
        Functions from an array of outcomes to a number, by name. They come after the mean, the sd,
        the minimum and the maximum.
    prob : float, default 0.94
        The probability of the central interval.
    draws : int, optional
        How many evenly spaced draws to use. By default all, or as many as give 400 million simulated
        values, but at least 200.
    random_seed : int, default 0
    data : dataframe or dict, optional
        The rows to use, in place of the model's ``pm.Data`` of the same names.
    progressbar : bool, default True

    Returns
    -------
    PredictiveCheck

    Warns
    -----
    TallWarning
        If the chains disagree, with an R-hat over 1.1.
    """
    prob, own = arguments.number("prob", prob, below=1), dict(statistics or {})
    data, by = with_labels(model, data, by=by)
    simulation = Simulation(idata, model, data, draws, random_seed, progressbar)
    known = [rv.name for rv in simulation.model.observed_RVs]
    if var_name not in known and (var_name is not None or len(known) != 1):
        raise ValueError(f"var_name must name one of the model's observed variables: {known}.")
    simulator = simulation.open(name := var_name or known[0])
    if (y := simulator.observed()).shape != simulator.shape:
        raise ValueError(
            f"{name!r} has {y.shape} observed values for {simulator.shape} rows. Set them together."
        )
    axis = simulation.row_axis(y.shape, by)
    y, labels = np.moveaxis(y, axis, 0).astype(float), pd.Index(["all"], name="group")
    groupings: list[tuple[Any, np.ndarray]] = [(slice(None), np.zeros(1, int))]
    if by is not None:
        codes, groups = group_codes("by", by, len(y))
        sizes, labels = np.bincount(codes) * y[0].size, labels.append(groups.astype(str))
        groupings.append((np.argsort(codes, kind="stable"), sizes.cumsum() - sizes))

    def measure(x: np.ndarray) -> np.ndarray:
        return np.hstack(
            [_statistics(x[order].ravel(), starts, own) for order, starts in groupings]
        )

    observed, replicates, below, equal = measure(y), [], np.zeros(y.shape), np.zeros(y.shape)
    for x in simulation.by_draws(simulator, axis):
        replicates.append(measure(x))
        below += x < y
        equal += x == y
    jitter = np.random.default_rng(random_seed).random(y.shape)
    pit = np.moveaxis((below + jitter * (equal + 1)) / (len(replicates) + 1), 0, axis)

    simulated, names, labels = np.array(replicates), [*_BUILT_IN, *own], labels.rename("group")
    lower, upper = np.quantile(simulated, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
    p = ((simulated > observed) + (simulated == observed) / 2).mean(axis=0)
    mean = simulated.mean(axis=0)
    columns = {"observed": observed, "mean": mean, "lower": lower, "upper": upper, "p": p}
    index = pd.MultiIndex.from_product([names, labels], names=["statistic", "group"])
    coords = {"chain": [0], "draw": simulation.kept, "group": labels}
    stored = {
        "posterior_predictive": xr.Dataset(
            {x: (list(coords), simulated[None, :, k]) for k, x in enumerate(names)}, coords
        ),
        "observed_data": xr.Dataset(
            {x: ("group", observed[k]) for k, x in enumerate(names)}, {"group": labels}
        ),
    }
    return PredictiveCheck(
        pd.DataFrame({key: values.ravel() for key, values in columns.items()}, index),
        xr.DataArray(pit, simulation.axes(name, pit.shape), name=name),
        result_of(stored),
    )


def _statistics(x: np.ndarray, starts: np.ndarray, own: dict[str, Callable]) -> np.ndarray:
    """Return (statistics, groups), for groups that are the runs of x from each of ``starts``."""
    sizes = np.diff(starts, append=len(x))
    means = np.add.reduceat(x, starts) / sizes
    centred = x - means.repeat(sizes)
    sds = np.sqrt(np.add.reduceat(centred * centred, starts) / sizes)
    ends = np.minimum.reduceat(x, starts), np.maximum.reduceat(x, starts)
    others = ([function(part) for part in np.split(x, starts[1:])] for function in own.values())
    return np.array([means, sds, *ends, *others], float)
