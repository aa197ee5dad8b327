"""Turn given draws into what ``pm.sample`` returns, by playing them back through it."""

from collections.abc import Set
from typing import Any

import numpy as np
import pymc as pm

from pymc_tall._compat import Step
from pymc_tall._hooks import finish
from pymc_tall.model.base import Parameters


class _Playback(Step):
    """Hands out given draws. Chains run one after another, so they come in order."""

    def __init__(self, model: pm.Model, points: Any, stats: Any) -> None:
        self._declare_stats(dict.fromkeys(stats[0], (np.int64, [])))
        self.vars, self._draws = list(model.value_vars), zip(points, stats)

    def _start_chain(self, rng: np.random.Generator) -> None:
        self.rng = rng

    def step(self, point: dict) -> tuple[dict, list[dict]]:
        new, stats = next(self._draws)
        return point | new, [stats]


def as_result(
    model: pm.Model,
    parameters: Parameters,
    thetas: np.ndarray,
    stats: list[dict],
    attrs: dict[str, Any],
    left_out: Set[str] = frozenset(),
    **options: Any,
) -> Any:
    """Return (chain, draw, parameter) draws with their dims, coords and constrained variables."""
    chains, draws, d = thetas.shape
    step = _Playback(model, map(parameters.unravel, thetas.reshape(-1, d)), stats)
    quiet = {"progressbar": False, "quiet": True, "compute_convergence_checks": False}
    result = pm.sample(
        draws, tune=0, chains=chains, cores=1, step=step, model=model, **quiet, **options
    )
    finish(result, attrs, left_out)
    return result
