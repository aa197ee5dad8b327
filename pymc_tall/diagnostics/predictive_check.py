"""Predictive checks: statistics of replicated data, and each row's rank among its replicates."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_tall._compat import group, result_of
from pymc_tall._streams import stream
from pymc_tall.diagnostics.labels import group_codes, with_labels
from pymc_tall.diagnostics.plots import misfit, plot_check
from pymc_tall.diagnostics.simulation import Simulation
from pymc_tall.diagnostics.survival import Censoring
from pymc_tall.model.outcomes import log_density
from pymc_tall.steps import arguments

_BUILT_IN = "mean", "sd", "min", "max"
_SHOWN = 30  # lines of the table, which fit a screen
_LARGEST_LOG = 500  # of a weight, so that their sum cannot overflow
_FEW_ROWS = 1000  # for each parameter. With more, leaving one row out changes no rank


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
        to 1, with ties broken at random. For the fitted rows, the draws are weighted to leave each row
        out. It is uniform if the model is right.
    idata : DataTree or InferenceData
        The statistics, in the groups ``posterior_predictive`` and ``observed_data``.
    """

    table: pd.DataFrame
    pit: xr.DataArray
    idata: Any

    def __repr__(self) -> str:
        lines = self.table.iloc[np.argsort(-misfit(self.table), kind="stable")[:_SHOWN]]
        rest = f"\nand {len(self.table) - _SHOWN:,} that fit better, in .table"
        return f"The worst fits first:\n{lines.to_string()}{rest * (len(self.table) > _SHOWN)}"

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

    It never holds a number for each draw and row. Where rows are censored at limits of their own, the
    statistics are points of the Kaplan–Meier curve.

    Parameters
    ----------
    idata : DataTree or InferenceData
        A result of any sampler that holds the model's free variables, but for latent ones.
    model : pymc.Model or bambi.Model, optional
        By default, the model of the enclosing ``with`` block.
    var_name : str, optional
        The observed variable, if the model has several.
    by : array, str or list of str, optional
        Also check within groups. It is a label for each row, or the names of columns of them.
    statistics : dict, optional
        Functions from an array of outcomes to a number, by name. They come after the mean, the sd,
        the minimum and the maximum.
    prob : float, default 0.94
        The probability of the central interval.
    draws : int, optional
        How many evenly spaced draws to use. By default all, or as many as give up to 400 million
        simulated values, but at least 200.
    random_seed : int, default 0
    data : dataframe or dict, optional
        The rows to use, in place of the model's ``pm.Data`` of the same names. With Bambi, a new table.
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
    simulation = Simulation(idata, model, data, draws, random_seed, progressbar, has_outcome=True)
    known = [rv.name for rv in simulation.model.observed_RVs]
    if var_name not in known and (var_name is not None or len(known) != 1):
        raise ValueError(f"var_name must name one of the model's observed variables: {known}.")
    simulator = simulation.open(name := var_name or known[0])
    if (y := simulator.observed()).shape != simulator.shape:
        raise ValueError(
            f"{name!r} has {y.shape} observed values for {simulator.shape} rows. Set them together."
        )
    simulation.choose_draws([simulator])
    axis, rng = simulation.row_axis(y.shape, by), stream(random_seed, "ties")
    is_fitted = _is_fitted(simulation.idata, name, y, len(known))
    y, labels = np.moveaxis(y, axis, 0).astype(float), ["all"]
    groupings: list[tuple[Any, np.ndarray]] = [(slice(None), np.zeros(1, int))]
    if by is not None:
        codes, groups = group_codes("by", by, len(y))
        labels += [", ".join(map(str, x)) if groups.nlevels > 1 else str(x) for x in groups]
        sizes = np.bincount(codes) * y[0].size
        groupings.append((np.argsort(codes, kind="stable"), sizes.cumsum() - sizes))
    limits = {side: np.moveaxis(x, axis, 0) for side, x in simulator.limits().items()}
    is_cut = {side: y >= x if side == "upper" else y <= x for side, x in limits.items()}
    censoring = _censoring(y, limits, is_cut, groupings, own)

    def measure(x: np.ndarray) -> np.ndarray:
        if censoring:
            return censoring.curves(None if x is y else x.ravel(), rng)
        x = x.clip(limits.get("lower", -np.inf), limits.get("upper", np.inf)) if limits else x
        return np.hstack(
            [_statistics(x[order].ravel(), starts, own) for order, starts in groupings]
        )

    weights: Iterator = repeat(np.True_)
    if is_fitted and _FEW_ROWS * simulation.n_parameters > y.size:
        with suppress(NotImplementedError):  # a simulator has no density, and no such fit
            weights = _leaving_out(simulation.by_draws(simulation.open(name, log_density), axis))
    observed, replicates, (below, equal), total = measure(y), [], np.zeros((2, *y.shape)), 0.0
    for x, weight in zip(simulation.by_draws(simulator, axis), weights):
        replicates.append(measure(x))
        below += weight * (x < y)
        equal += weight * (x == y)
        total += weight
    # The observed value counts as one more replicate. Of a censored one, only a range is known.
    one = total / len(replicates)
    low = np.where(is_cut.get("lower", False), 0, below)
    high = np.where(is_cut.get("upper", False), total, below + equal) + one
    pit = np.moveaxis(rng.uniform(low, high) / (total + one), 0, axis)

    simulated, names = np.array(replicates), censoring.names if censoring else [*_BUILT_IN, *own]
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


def _is_fitted(idata: Any, name: str, y: np.ndarray, n_outcomes: int) -> bool:
    """Say whether these are the rows of the fit, as far as the result shows."""
    if (stored := group(idata, "observed_data").get(name)) is not None:
        return np.array_equal(stored, y)
    total = group(idata, "sample_stats").get("total_rows")
    return total is None or n_outcomes > 1 or int(total.max()) in (*y.shape, y.size)


def _leaving_out(each: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield each draw's weight for each row, from its logp. A fit leans towards its own rows."""
    yield np.ones((first := next(each).copy()).shape)
    yield from (np.exp(np.nan_to_num(first - x).clip(max=_LARGEST_LOG)) for x in each)


def _censoring(
    y: np.ndarray, limits: dict, is_cut: dict, groupings: list, own: dict
) -> Censoring | None:
    """Return that of one side. On both, the limits must be known for every row."""
    sides = [side for side, marks in is_cut.items() if marks.any()]
    if len(sides) != 1:
        if sides and not all(np.isfinite(x).all() for x in limits.values()):
            raise ValueError(
                "Rows are censored on both sides, at limits that the others lack, so no replicate "
                "can be censored alike. Give every row its two limits, or compare models with loo."
            )
        return None
    if own or is_cut[sides[0]].all():
        raise ValueError(
            "Censored rows are compared by the Kaplan–Meier curve alone. That takes no statistics=, "
            "and needs some rows that are not censored."
        )
    places = np.arange(y.size).reshape(y.shape)
    groups = [x for order, starts in groupings for x in np.split(places[order].ravel(), starts[1:])]
    return Censoring(y.ravel(), limits[sides[0]].ravel(), 1 if sides == ["upper"] else -1, groups)


def _statistics(x: np.ndarray, starts: np.ndarray, own: dict[str, Callable]) -> np.ndarray:
    """Return (statistics, groups), for groups that are the runs of x from each of ``starts``."""
    sizes = np.diff(starts, append=len(x))
    means = np.add.reduceat(x, starts) / sizes
    centred = x - means.repeat(sizes)
    sds = np.sqrt(np.add.reduceat(centred * centred, starts) / sizes)
    ends = np.minimum.reduceat(x, starts), np.maximum.reduceat(x, starts)
    others = ([function(part) for part in np.split(x, starts[1:])] for function in own.values())
    return np.array([means, sds, *ends, *others], float)
