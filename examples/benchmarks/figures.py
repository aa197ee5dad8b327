"""The figures of the README and of docs/benchmarks.md. Colours are Okabe and Ito's."""

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats
from workloads import shape_of

STYLES = {
    "ConfidenceMH": ("#0072B2", "o"),
    "ExactMH": ("#56B4E9", "s"),
    "nutpie": ("#D55E00", "^"),
    "nutpie, estimate": ("#D55E00", "^"),
    "BlackJAX SGLD": ("#009E73", "D"),
    "HMCECS": ("#CC79A7", "v"),
}
plt.rcParams |= {"font.size": 13, "lines.linewidth": 2.2, "figure.constrained_layout.use": True}


def scaling(results: dict, path: str) -> None:
    """Save ESS per second against the rows, for 10 coefficients."""
    figure, ax = plt.subplots(figsize=(8, 5.2))
    tall = {shape_of(work)[0]: runs for work, runs in results.items() if work.endswith("x10")}
    for name, (colour, marker) in STYLES.items():
        rates = {n: runs[name].ess / runs[name].seconds for n, runs in tall.items() if name in runs}
        style = {"linestyle": "--", "markerfacecolor": "white"} if "estimate" in name else {}
        ax.loglog(
            list(rates), list(rates.values()), marker=marker, color=colour, label=name, **style
        )
    ax.set(xlabel="Rows", ylabel="Effective draws per second, with set-up")
    ax.legend(loc="lower left")
    figure.savefig(path, dpi=110)


def overlay(runs: dict, path: str) -> None:
    """Save three of our marginal posteriors on top of nutpie's."""
    figure, axes = plt.subplots(1, 3, figsize=(10, 3.4), sharey=True)
    nuts, ours = runs["nutpie"], runs["ConfidenceMH"]
    for k, ax in enumerate(axes):
        grid = nuts.mean[k] + nuts.sd[k] * np.linspace(-4, 4, 200)
        theirs, own = (stats.gaussian_kde(run.first[:, k], 0.25)(grid) for run in (nuts, ours))
        ax.fill_between(
            grid, theirs, color="#E69F00", alpha=0.6, label=f"NUTS (nutpie): {nuts.seconds:.0f} s"
        )
        ax.plot(grid, own, color="#0072B2", label=f"ConfidenceMH: {ours.seconds:.1f} s")
        ax.set(xlabel=f"β[{k}]")
        ax.locator_params("x", nbins=3)
    axes[0].set(ylabel="Posterior density", ylim=(0, 1.1 * max(ax.dataLim.y1 for ax in axes)))
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False
    )
    figure.savefig(path, dpi=110)
