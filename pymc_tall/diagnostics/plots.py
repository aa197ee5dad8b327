"""Plots of what subsampling costs and how it decides. Colours are Okabe and Ito's."""

from typing import Any

import numpy as np

from pymc_tall.chains.metropolis import MetropolisChain
from pymc_tall.diagnostics.decision import record
from pymc_tall.kernels.accept.sequential import SequentialTest

_BLUE, _VERMILION = "#0072B2", "#D55E00"


def _axes(ax: Any) -> Any:
    import matplotlib.pyplot as plt  # only the plots need it

    return plt.subplots(figsize=(7, 4.2), layout="constrained")[1] if ax is None else ax


def plot_cost(idata: Any, *, ax: Any = None) -> Any:
    """Plot the distribution of the rows that a draw read.

    Parameters
    ----------
    idata : DataTree or InferenceData
        A result of one of this package's steps.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    stats = getattr(idata, "sample_stats", {})
    if "rows_read" not in stats:
        raise ValueError("This result has no rows_read stat: it is not from a pymc_tall step.")
    rows, ax = stats["rows_read"].values.ravel(), _axes(ax)
    n = int(stats["total_rows"].max()) if "total_rows" in stats else 0
    edges = np.append(-0.5, 2.0 ** np.arange(np.log2(max(rows.max(), n, 1) + 1) + 1) - 0.5)
    ax.hist(
        rows, edges, weights=np.full(len(rows), 100 / len(rows)), color=_BLUE, edgecolor="white"
    )
    ax.axvline(
        rows.mean(),
        color=_VERMILION,
        linewidth=2.5,
        label=f"Mean: {rows.mean():,.{0 if rows.mean() > 100 else 2}f}",
    )
    if n:
        ax.axvline(n, color="black", linestyle="--", linewidth=2, label=f"All rows: {n:,}")
    ax.set_xscale("symlog", linthresh=1, linscale=0.4)
    ax.set(xlabel="Rows read by a draw", ylabel="Share of draws (%)", xlim=(-0.5, 2 * edges[-1]))
    ax.set(yscale="log", ylim=(50 / len(rows), 200))  # the rare, dear draws make up the mean
    ax.legend(loc="best")
    return ax


def plot_decision(step: Any, *, ax: Any = None, random_seed: int = 0) -> Any:
    """Plot one test's confidence interval as it closes in on the sum of the residuals.

    The move is accepted if that sum is above the threshold, and the test stops as soon as its
    interval leaves the threshold out. Most decisions take one look or none, so a longer one is
    picked. The step is not changed. If it took full passes, and so makes no test, a proxy is set up
    for the picture.

    Parameters
    ----------
    step : ConfidenceMH or AusterityMH
        A step that has been built.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, in a new figure.
    random_seed : int, default 0
        Another seed shows another decision.

    Returns
    -------
    matplotlib.axes.Axes
    """
    rng = np.random.default_rng(random_seed)
    chain = step._recipe_with_test().dispersed(rng) if hasattr(step, "_recipe_with_test") else None
    if not (isinstance(chain, MetropolisChain) and isinstance(chain.test, SequentialTest)):
        raise TypeError(f"plot_decision takes a ConfidenceMH or an AusterityMH, not {type(step)}.")
    chain.stop_tuning()
    with np.errstate(all="ignore"):
        d = record(chain, chain.test, rng)
    ax, (low, high) = _axes(ax), d.intervals.T
    ax.fill_between(d.rows, low, high, color=_BLUE, alpha=0.2, label="Confidence interval")
    ax.vlines(d.rows, low, high, color=_BLUE, alpha=0.4)
    ax.plot(d.rows, d.estimates, "o-", color=_BLUE, label="Estimate")
    ax.axhline(d.threshold, color=_VERMILION, linewidth=2.5, label="Threshold")
    ax.axhline(d.truth, color="black", linestyle="--", label="All rows")
    # Early intervals can be vast, and would flatten the end of the story.
    reach = max(1.5 * np.ptp(d.intervals[-3:]), 3 * abs(d.threshold - d.truth))
    outcome = {True: "Accepted", False: "Rejected", None: "Left to a full pass"}[d.accepted]
    ax.set(
        xscale="log",
        xlabel="Rows read",
        ylabel="Sum of the residuals' changes",
        ylim=(d.truth - 1.3 * reach, d.truth + reach),
        title=f"{outcome} after {d.rows[-1]:,} of {chain.residuals.n:,} rows",
    )
    ax.legend(loc="lower center", ncols=2, framealpha=1, fontsize="small")
    return ax
