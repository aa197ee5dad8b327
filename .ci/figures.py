"""Draw the figures that teach the method: ``python .ci/figures.py`` saves them in docs/."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy import special, stats

DOCS = Path(__file__).parents[1] / "docs"
BLUE, VERMILION = "#0072B2", "#D55E00"


def one_row():
    x, anchor, theta = 1.5, 1.0, np.linspace(-1, 3, 200)
    h, p, row = theta - anchor, special.expit(x * anchor), special.log_expit(x * theta)
    proxy = np.log(p) + x * (1 - p) * h - x**2 * p * (1 - p) * h**2 / 2
    bound = 0.1 * abs(x * h) ** 3 / 6
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6))
    for ax, less, label in zip(axes, [0, proxy], ["Log-likelihood", "Remainder"]):
        band = proxy - less - bound, proxy - less + bound
        ax.fill_between(theta, *band, color=BLUE, alpha=0.2, lw=0, label="Bound")
        ax.plot(theta, proxy - less, "--", color=BLUE, label="Proxy")
        ax.plot(theta, row - less, color=VERMILION, label=f"A row with x = {x}, y = 1")
        ax.set(xlabel="θ, with the anchor at 1", ylabel=label)
    axes[0].legend(loc="lower right")
    return figure


def one_decision():
    """A close call of the page's own sampler, from 1 sd below the anchor to 2 above."""
    page: dict = {}
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "how-it-works.md").read_text("utf-8"), re.S)
    exec("".join(blocks[:2]), page)
    a, b, c, total = -page["sd"], 2 * page["sd"], page["c"], page["C"]
    r, limit = page["remainder"](..., b) - page["remainder"](..., a), total * (b**3 - a**3)
    i, looks = page["rng"].choice(len(c), 1024, p=c / total), np.arange(1, 8)
    counts, threshold = 8 * 2**looks, 0.55 * limit
    means = (r[i] * total / c[i]).cumsum()[counts - 1] / counts
    radii = limit * np.sqrt(2 * np.log(2 * 2**looks / 0.01) / counts)
    read = slice(np.argmax(abs(means - threshold) > radii) + 1)
    figure, ax = plt.subplots(figsize=(9, 3.6))
    ax.errorbar(counts[read], means[read], radii[read], fmt="o", capsize=5, label="Mean ± radius")
    ax.axhline(threshold, color=VERMILION, label="Threshold ψ")
    ax.axhline(r.sum(), color="black", linestyle="--", lw=1, label="Σ r on all rows")
    ax.set(xscale="log", xlabel="Rows read", ylabel="Σ r")
    ax.set_xticks(counts[read], counts[read])
    ax.minorticks_off()
    ax.set_title(f"Accepted after {counts[read][-1]} of {len(c):,} rows")
    ax.legend(loc="upper right", ncols=3)
    return figure


def funnel():
    """Exact draws for four groups, each of whose rows estimate its effect with an sd of 1."""
    rng, estimates, grid = np.random.default_rng(0), [2.5, -2, 1, -0.5], np.linspace(-4, 4, 2000)
    logs = stats.norm.logpdf(estimates, 0, np.hypot(np.exp(grid), 1)[:, None]).sum(axis=1)
    chances = special.softmax(logs + stats.norm.logpdf(grid, 0, 2.5))
    tau, w = np.exp(rng.choice(grid, 3000, p=chances)), rng.normal(size=3000)
    s = (1 / tau**2 + 1) ** -0.5
    u = s**2 * estimates[0] + s * w
    figure, axes = plt.subplots(1, 3, figsize=(9, 3.6), sharey=True)
    for ax, values, label in zip(
        axes, [u, u / tau, w], ["Centred: u", "Non-centred: u / τ", "Ours: w"]
    ):
        ax.plot(values, np.log(tau), ".", color=BLUE, markersize=2)
        ax.set_xlabel(label)
    axes[0].set_ylabel("log τ")
    return figure


if __name__ == "__main__":
    plt.rcParams |= {"font.size": 12, "lines.linewidth": 2, "figure.constrained_layout.use": True}
    for draw in (one_row, one_decision, funnel):
        draw().savefig(DOCS / f"{draw.__name__.replace('_', '-')}.png", dpi=90)
