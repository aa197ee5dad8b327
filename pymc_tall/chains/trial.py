"""A short run, which measures what a draw will cost."""

import time
from typing import NamedTuple

import numpy as np
from numba.core.event import install_timer

from pymc_tall.chains.recipe import Recipe
from pymc_tall.fit import cost

_STEPS = 100  # which give the acceptance rate to within 0.05
_PASSES, _ROWS = 4, 2_000_000  # or fewer, once they have read both so many passes and so many rows
_UNSOUND = 1e12  # times its cost: any sound way is better, and any way is better than none


class Trial(NamedTuple):
    """A recipe, with the outcome of a short run."""

    recipe: Recipe
    rows_per_draw: float
    seconds_per_draw: float = 0.0
    acceptance: float = 1.0
    is_sound: bool = True
    cost: float = 0.0  # of a step that moves, in the unit of ``fit/cost.py``


def trial_run(recipe: Recipe, steps_per_draw: int | None) -> Trial:
    """Run a chain briefly, with set-up's settings. That also loads every kernel, before PyMC forks."""
    proxy, start = recipe.setup.proxy, recipe.setup.pilot.thetas[-1]
    chain = recipe.chain(start, np.random.default_rng(0))
    steps = steps_per_draw or recipe.first_steps
    chain.stop_tuning()
    runs: list[list[float]] = []
    compiling: list[float] = []
    rows, distance, started = 0, 0.0, time.perf_counter()
    with install_timer("numba:compiler_lock", compiling.append):
        while len(runs) < _STEPS and rows < max(_PASSES * proxy.n_rows, _ROWS):
            rows += (stats := chain.advance(1))["rows_read"]
            runs.append([stats[name] for name in ("accepted", "n_steps", "full_passes")])
            distance = max(distance, (abs(chain.theta - start) / (1 + abs(start))).max())
    (accepted, gradients, passes), count = np.mean(runs, axis=0), len(runs)
    seconds = (time.perf_counter() - started - sum(compiling)) / count
    swept = min(gradients * proxy.n_merged + passes * proxy.n_rows, rows / count)
    price = swept + cost.of_step(gradients, 0, len(start), rows / count - swept)
    # Allow for the luck of a short run. One that has never left its start has measured nothing.
    is_sound = recipe.is_sound((accepted + 0.4 / count**0.5) * (distance > 1e-10 or count < 10))
    price *= (1 if is_sound else _UNSOUND) / max(accepted, 0.4)
    return Trial(recipe, steps * rows / count, steps * seconds, accepted, is_sound, price)
