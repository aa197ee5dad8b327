"""Plots of what subsampling costs and how it decides. Colours are Okabe and Ito's."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np

from pymc_tall._compat import as_groups
from pymc_tall.diagnostics.costs import rows_read, total_rows
from pymc_tall.diagnostics.decision import recipe_with_test, record
from pymc_tall.diagnostics.survival import SURVIVAL
from pymc_tall.kernels.density import quietly
from pymc_tall.steps import arguments
from pymc_tall.steps.approximate import AusterityMH
from pymc_tall.steps.confidence import ConfidenceMH
from pymc_tall.steps.subsampled import SubsampledMH

_BLUE, _VERMILION, *_ = _COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"
_POINTS = 300  # of a curve
_MOST_GROUPS, _MOST_CURVES = 60, 10  # that fit on a page


def _axes(ax: Any) -> Any:
    import matplotlib.pyplot as plt  # slow to import, and only the plots need it

    return plt.subplots(figsize=(7, 4.2), layout="constrained")[1] if ax is None else ax


def plot_cost(idata: Any, *, ax: Any = None) -> Any:
    """Plot the distribution of the rows that a draw read.

    Parameters
    ----------
    idata : DataTree or InferenceData, or a dict of them by name
        Results of this package's steps, or of NUTS, which reads all rows at each leapfrog step.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, in a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    several = isinstance(idata, Mapping) and "posterior" not in idata and len(idata) > 0
    results, costs = {k: as_groups(x) for k, x in (idata if several else {"": idata}).items()}, {}
    for name, result in results.items():
        if (rows := rows_read(result)) is None:
            raise ValueError(
                f"{f'The result {name!r}' if several else 'This result'} does not say what it read: "
                "it has no rows_read stat, nor NUTS's n_steps beside the observed data."
            )
        costs[name] = rows
    ax, n = _axes(ax), max(map(total_rows, results.values()))
    most = max(n, 1, *(rows.max() for rows in costs.values()))
    edges = np.append(-0.5, 2.0 ** np.arange(np.log2(most + 1) + 1) - 0.5)
    for (name, rows), colour in zip(costs.items(), cycle(_COLOURS)):
        shares, alpha = np.full(len(rows), 100 / len(rows)), 0.5 if several else 1
        ax.hist(rows, edges, weights=shares, color=colour, edgecolor="white", alpha=alpha)
        mean = f"{rows.mean():,.{0 if rows.mean() > 100 else 2}f}"
        label, colour = (
            (f"{name}: mean {mean}", colour) if several else (f"Mean: {mean}", _VERMILION)
        )
        ax.axvline(rows.mean(), color=colour, linewidth=2.5, label=label)
    if n:
        ax.axvline(n, color="black", linestyle="--", linewidth=2, label=f"All rows: {n:,}")
    ax.set_xscale("symlog", linthresh=1, linscale=0.4)
    ax.set(xlabel="Rows read by a draw", ylabel="Share of draws (%)", xlim=(-0.5, 2 * edges[-1]))
    # The rare, dear draws make up the mean.
    ax.set(yscale="log", ylim=(50 / max(map(len, costs.values())), 200))
    ax.legend(loc="best", fontsize="small")
    return ax


def plot_decision(
    step: Any, *, which: str = "typical", ax: Any = None, random_seed: int = 0
) -> Any:
    """Plot one decision: how the test closes in on the sum of the remainders.

    The move is accepted if that sum is above the threshold. The shaded funnel holds the thresholds
    that the test could not yet decide, found by running it again on the same rows. So it stops
    where the threshold leaves the funnel. The step is not changed. If it took another way than its
    own test, a proxy is set up for the picture.

    Parameters
    ----------
    step : ConfidenceMH, AusterityMH or SubsampledMH
        A step that has been built.
    which : {"typical", "hard", "wrong"}, default "typical"
        Among 100 decisions that read rows, the one of median cost or the dearest. Or the first in
        1,000 that differs from the full-data decision; that search takes a pass for each.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default, in a new figure.
    random_seed : int, default 0
        Another seed shows another decision.

    Returns
    -------
    matplotlib.axes.Axes
    """
    arguments.choice("which", which, ("typical", "hard", "wrong"))
    if not isinstance(step, ConfidenceMH | AusterityMH | SubsampledMH):
        raise TypeError(
            "plot_decision takes a ConfidenceMH, an AusterityMH or a SubsampledMH, not "
            f"{type(step).__name__}."
        )
    rng = np.random.default_rng(random_seed)
    chain: Any = recipe_with_test(step).dispersed(rng)
    chain.stop_tuning()
    with quietly():
        d = record(chain, which, rng)
    ax, rows, n = _axes(ax), len(d.estimates), chain.residuals.n
    first = max(min(d.needed.min(), rows) // 4, 1)
    needed = d.needed.clip(first, d.limit)
    ax.fill_betweenx(d.others, first, needed, color=_BLUE, alpha=0.2, lw=0, label="Still undecided")
    counts = np.unique(np.geomspace(first, rows, _POINTS).round().astype(int))
    estimate = {"color": _BLUE, "marker": "o", "markevery": [-1], "label": "Estimate"}
    ax.plot(counts, d.estimates[counts - 1], **estimate)
    ax.axhline(d.threshold, color=_VERMILION, linewidth=2.5, label="Threshold")
    ax.axhline(d.truth, color="black", linestyle="--", label="All rows")
    ax.axvline(rows, color="grey", linewidth=1)
    outcome = "Accepted" if d.accepted else "Rejected"
    if d.took_a_pass:
        outcome = "Left to a full pass"
    elif d.accepted != (d.truth > d.threshold):
        outcome = f"Wrongly {outcome.lower()}"
    free = f"\n{1 - d.share:.0%} of decisions read no row" * bool(d.share < 1)
    ax.set(
        xscale="log",
        xlim=(first, 1.1 * d.limit),
        xlabel="Rows read",
        ylabel="Sum of the remainders' changes",
        ylim=(d.others[0], d.others[-1]),
        title=f"{outcome} after {rows:,} of {n:,} rows{free}",
    )
    corner = "lower" if d.threshold > d.truth else "upper"  # away from the threshold
    ax.legend(loc=f"{corner} center", ncols=2, framealpha=1, fontsize="small")
    return ax


def misfit(table: Any) -> np.ndarray:
    """Return how far each line of a check is from its replicates: by p, and then by their spread."""
    gap, width = abs(table["observed"] - table["mean"]), table["upper"] - table["lower"]
    return np.asarray(abs(table["p"] - 0.5).round(3) + 1e-4 * (gap / (gap + width)).fillna(0))


def plot_check(table: Any, pit: np.ndarray) -> np.ndarray:
    """Draw a ``PredictiveCheck``: a panel for each statistic or survival curve, and one for the PIT."""
    import matplotlib.pyplot as plt

    names, groups = (table.index.unique(level) for level in ("statistic", "group"))
    is_curve = names[0].startswith(SURVIVAL)
    worst = misfit(table).reshape(len(names), -1).max(axis=0)
    kept = np.argsort(-worst[1:], kind="stable")[: _MOST_CURVES if is_curve else _MOST_GROUPS] + 1
    groups = groups[np.append(0, np.sort(kept))]
    if not is_curve and table.loc[["min", "max"], "observed"].isin([0, 1]).all():
        names = names.drop(["min", "max"])  # those of a 0/1 outcome say nothing
    panels = groups if is_curve else names
    height = 3 if is_curve else max(3, 1 + len(groups) / 7)  # room for every label
    size = 10, height * (lines := len(panels) // 3 + 1)
    axes = plt.subplots(lines, 3, figsize=size, layout="constrained")[1].ravel()
    for ax, name in zip(axes, panels):
        if is_curve:
            part, at = table.xs(name, level="group"), [float(x[len(SURVIVAL) :]) for x in names]
            ax.fill_between(
                at, part["lower"], part["upper"], color=_BLUE, alpha=0.4, label="Replicates"
            )
            ax.plot(at, part["observed"], "o-", color=_VERMILION, markersize=4, label="Observed")
            ax.set(xlabel="Time", ylabel="Kaplan–Meier survival")
        else:
            part, at = table.loc[name].loc[groups], list(range(0, -len(groups), -1))
            ax.hlines(at, part["lower"], part["upper"], _BLUE, linewidth=4, label="Replicates")
            ax.plot(part["mean"], at, "|", color=_BLUE, markersize=10)
            ax.plot(part["observed"], at, "o", color=_VERMILION, markersize=4, label="Observed")
            ax.set_yticks(at, groups, fontsize="x-small")
        ax.set_title(name)
    if len(groups) < len(worst):
        axes[0].figure.suptitle(f"The {len(kept)} groups of {len(worst) - 1:,} that fit worst")
    axes[0].legend(fontsize="small")
    ax = axes[len(panels)]
    ax.hist(pit.ravel(), 20, range=(0, 1), density=True, color=_BLUE, edgecolor="white")
    ax.axhline(1, color="black", linestyle="--")
    ax.set_title("PIT, which should be flat")
    for ax in axes[len(panels) + 1 :]:
        ax.remove()
    return axes[: len(panels) + 1]
