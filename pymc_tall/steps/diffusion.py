"""The arguments that SGLD and SGHMC share."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from pymc.exceptions import SamplingError

from pymc_tall.chains.diffusion import Schedule
from pymc_tall.chains.diffusion_recipe import DiffusionRecipe
from pymc_tall.chains.trial import Trial, trial_run
from pymc_tall.fit.result import Setup
from pymc_tall.steps import arguments
from pymc_tall.steps.base import STATS
from pymc_tall.steps.gradient_step import GradientStep


class DiffusionStep(GradientStep):
    """A subclass supplies ``_dynamics`` and ``_claims``."""

    _dynamics: Callable
    default_tune_steps = 200  # each is many steps
    stats_dtypes_shapes = STATS | {"variance_inflation": (np.float64, [])}

    def __init__(
        self,
        vars: Any = None,
        *,
        step_size: float | Schedule | None = None,
        batch_size: int | None = None,
        precondition: bool = True,
        **shared: Any,
    ) -> None:
        if step_size is not None:
            arguments.number("step_size", step_size(0) if callable(step_size) else step_size)
        self._step_size = step_size
        self._batch_size = 0 if batch_size is None else arguments.count("batch_size", batch_size)
        precondition = arguments.choice("precondition", precondition, (True, False))
        self._needs = self._needs._replace(recentre=precondition)
        super().__init__(vars, **shared)

    def _new_recipe(self, setup: Setup, rng: np.random.Generator) -> DiffusionRecipe:
        self._check_continuous(setup)
        return DiffusionRecipe(
            setup, self._dynamics, self._step_size, self._batch_size, self._needs.recentre, rng
        )

    def _trial(self, setup: Setup) -> Trial:
        recipe = self._new_recipe(setup, np.random.default_rng(0))
        try:
            return trial_run(recipe, self._fixed_steps)
        except SamplingError:  # it is for the chains to raise the error
            recipe.inflation = max(recipe.inflation, 1.0)
            return Trial(recipe, recipe.rows_per_draw)

    def _warning(self, trial: Trial) -> str | None:
        return cast(DiffusionRecipe, trial.recipe).warning() or super()._warning(trial)
