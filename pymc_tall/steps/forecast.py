"""Say, before sampling, what set-up found and whether it will pay."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pymc_tall.fit.mode import Modes
from pymc_tall.fit.result import Setup

_COSTLY, _DEARER_THAN_NUTS = 0.5, 5  # passes a draw
_TRIAL_STEPS = 100  # which gives the acceptance rate to within 0.05
_TRIAL_PASSES = 4  # or fewer steps, if they cost this much
_TRIAL_ROWS = 2_000_000  # which is no time at all

SEPARATED = (
    "The rows show separation: many become certain as some coefficients grow without end. Only the "
    "prior bounds those, and the rows concerned are exact, so draws may be dear. Look for a "
    "predictor that gives the outcome away, or choose the prior with care."
)


class Trial(NamedTuple):
    """The outcome of a short run."""

    rows_per_draw: float
    acceptance: float
    passes: float
    steps: int

    def is_cheaper_than(self, other: "Trial") -> bool:
        """Say whether a draw that moves reads fewer rows, by more than the luck of short runs."""
        own, others = (t.rows_per_draw / max(t.acceptance, 1 / t.steps) for t in (self, other))
        return own < others * (1 - (1 + min(self.steps, other.steps)) ** -0.5)


def trial_run(chain: Any, steps_per_draw: int, n_rows: int) -> Trial:
    """Run a chain briefly, with set-up's settings."""
    chain.stop_tuning()
    n, rows = max(n_rows, 1), 0
    accepted: list[float] = []
    while len(accepted) < _TRIAL_STEPS and rows < max(_TRIAL_PASSES * n, _TRIAL_ROWS):
        stats = chain.advance(1)
        rows += stats["rows_read"]
        accepted.append(stats["accepted"])
    steps = len(accepted)
    return Trial(steps_per_draw * rows / steps, float(np.mean(accepted)), rows / n, steps)


def counted(number: int, noun: str) -> str:
    """Return, say, "1 row" or "2,000 rows"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def describe(setup: Setup) -> list[tuple[str, str]]:
    """Return the lines of the plan that all methods share."""
    split, proxy = setup.model, setup.proxy
    terms = ((t.name, t.rows.n, t.design.n_predictors) for t in split.terms)
    lines = [
        ("term", f"{name}: {counted(n, 'row')}, {counted(k, 'predictor')} a row")
        for name, n, k in terms
    ]
    small = "".join(f", {name}" for name in split.small_terms)
    merged = f", merged into {proxy.n_merged:,}" * (proxy.n_merged < proxy.n_exact)
    kind, bounded = proxy.kind.name, proxy.weighted is not None or proxy.cells
    if proxy.cells:
        cells = counted(sum(len(cells.sizes) for cells in proxy.cells), "cell")
        kind += f", on {cells} with {proxy.n_merged - proxy.n_exact:,} nodes"
    return [
        *lines,
        ("base", f"priors of {counted(len(split.parameters.initial), 'parameter')}{small}"),
        ("way", setup.fit.way or "a proxy, and a few rows a step"),
        ("proxy", f"{kind}; {counted(split.base.n_coefficients, 'coefficient')}"),
        ("exact rows", f"{proxy.n_exact:,}{merged}" if proxy.n_exact else "none"),
        ("bounds", "by interval arithmetic" if bounded else "none"),
    ]


def about_modes(modes: Modes) -> Iterator[str]:
    """Yield a warning for each kind of other mode."""
    if modes.rivals:
        yield (
            f"Searches ended in {1 + len(modes.rivals)} different modes of comparable mass, and there "
            "may be more. The chains start in each in turn, so that R-hat shows it. A chain seldom "
            "leaves its mode, so the shares of the draws are not the modes' masses. Constrain the "
            "model to one mode, or weigh them with pm.sample_smc on a subset of the rows."
        )
    if modes.relabelled:
        yield (
            "Searches ended in different modes that only swap labels, as a mixture's do. The chains "
            "keep to one labelling, which changes no prediction. To choose it, order the components."
        )


def little_gain(setup: Setup, trial: Trial) -> str | None:
    """Return why a model will gain little, and what to use; or None if it will gain."""
    proxy, pilot, n = setup.proxy, setup.fit.pilot, setup.proxy.n_rows
    if not n:
        return (
            "The model has too few rows to subsample, so every step uses the full data. The "
            "posterior is right, but plain NUTS, pm.sample(), does the same with less set-up."
        )
    passes = trial.rows_per_draw / n
    if passes < _COSTLY or setup.fit.way:
        return None
    if unbounded := [op for term in proxy.terms for op in term.formula.unbounded_ops]:
        cause = f"there is no interval rule for {', '.join(unbounded)}, so the rows have no bounds"
    elif pilot.effort.jumps:
        cause = "the log-density jumps as the parameters change, and gradients do not see a jump"
    elif proxy.n_merged * pilot.n_steps > 0.1 * n:  # a real part of that cost
        cause = f"the proxy fits {proxy.n_exact:,} of the {n:,} rows too poorly to stand for them"
    elif not proxy.kind.expands:
        cause = "without a proxy, a subsample can seldom decide"
    else:
        cause = f"{n:,} rows are too few for this method, with these settings, to pay on this model"
    advice = (
        "NUTS makes more, but is simpler"
        if passes < _DEARER_THAN_NUTS
        else "NUTS may well be faster"
    )
    return (
        f"A draw will cost about {passes:.1f} full passes over the data: {cause}. The step's "
        f"guarantee is not affected. {advice}."
    )
