"""Say, before sampling, what set-up found and whether it will pay."""

from typing import Any, NamedTuple

import numpy as np

from pymc_tall.fit.result import Setup

_COSTLY, _DEARER_THAN_NUTS = 0.5, 5  # passes a draw
_TRIAL_STEPS = 100  # which gives the acceptance rate to within 0.05
_TRIAL_PASSES = 4  # or fewer steps, if they cost this much
_TRIAL_ROWS = 2_000_000  # which is no time at all

SEVERAL_MODES = (
    "Searches from different starts ended in different modes. All chains will sample around the "
    "best one, so R-hat cannot reveal the others. If the modes mirror each other, as with a "
    "mixture's labels, add an ordering constraint; otherwise compare with NUTS or pm.sample_smc "
    "on a subset of the rows."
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


def describe(setup: Setup) -> list[tuple[str, str]]:
    """Return the lines of the plan that all methods share."""
    split, proxy = setup.model, setup.proxy
    lines = [
        ("term", f"{t.name}: {t.rows.n:,} rows, {t.design.n_predictors} predictor(s) a row")
        for t in split.terms
    ]
    small = "".join(f", {name}" for name in split.small_terms)
    bounded = "by interval arithmetic" if proxy.weighted is not None else "none"
    return [
        *lines,
        ("base", f"priors of {len(split.parameters.initial):,} parameters{small}"),
        ("way", setup.fit.way or "a proxy, and tests on a few rows"),
        ("proxy", f"{proxy.kind.name}; {split.base.n_coefficients:,} coefficients"),
        ("exact rows", f"{proxy.n_exact:,}, merged into {proxy.n_merged:,}"),
        ("bounds", bounded),
    ]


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
