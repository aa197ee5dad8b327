"""The arguments and warnings that the Metropolis methods share."""

from typing import Any

import numpy as np

from pymc_tall._errors import NotTallError
from pymc_tall.chains.full_pass import FullPassRecipe
from pymc_tall.chains.life import Recipe
from pymc_tall.chains.metropolis import Method, MetropolisRecipe
from pymc_tall.fit.explore import Job
from pymc_tall.fit.result import Setup
from pymc_tall.fit.ways import set_up
from pymc_tall.kernels.density import quietly
from pymc_tall.model.reader import ModelReader
from pymc_tall.steps import arguments
from pymc_tall.steps.base import STATS, TallStep
from pymc_tall.steps.forecast import Trial

ASSUMES_BOUNDS = "that the bounds hold; each row that is read is checked against its own"
_POOR_ACCEPTANCE = 0.5  # a sound proxy gives over 0.7
_FEWEST_GRADIENTS = 4  # that a draw takes with full passes
_LUCK = 0.4  # the sd of one decision, to allow for the luck of a short trial


class MetropolisStep(TallStep):
    """A subclass supplies ``_method`` and ``_claims``."""

    _takes_discrete = True
    _takes_turns = True  # with other step methods

    def __init__(
        self,
        vars: Any = None,
        *,
        proposal: str = "hmc",
        proxy: str | None = "taylor",
        proposal_scale: float | None = None,
        target_accept: float | None = None,
        **shared: Any,
    ) -> None:
        arguments.choice("proposal", proposal, ("hmc", "random_walk", "langevin"))
        taylor = arguments.choice("proxy", proxy, ("taylor", None)) is not None
        if proposal_scale is not None:
            proposal_scale = arguments.number("proposal_scale", proposal_scale)
        if target_accept is not None:
            target_accept = arguments.number("target_accept", target_accept, below=1)
        if proposal == "hmc" and (proxy is None or proposal_scale is not None):
            proposal = "random_walk"
        # A fixed scale is in the model's coordinates.
        full_passes = self._needs.full_passes and proposal == "hmc"
        self._needs = self._needs._replace(
            taylor=taylor, recentre=proposal_scale is None, full_passes=full_passes
        )
        self._chosen = self._method(proposal)._replace(
            proposal=proposal, scale=proposal_scale, target=target_accept
        )
        if proposal == "hmc":
            self.default_tune_steps = 200  # the pilot runs have tuned this very proposal
            self._declare_stats(STATS | {"diverging": (bool, []), "energy": (np.float64, [])})
        super().__init__(vars, **shared)

    def _fine_print(self) -> tuple[tuple[str, str], ...]:
        proxies = [recipe.setup.proxy for recipe in (self._recipe, *self._rivals)]
        has_a_test = any(proxy.n_exact < proxy.n_rows for proxy in proxies)
        return super()._fine_print() if has_a_test else ()

    def _method(self, proposal: str) -> Method:
        raise NotImplementedError

    def _check_variables(self, reader: ModelReader) -> None:
        if not self._takes_turns:
            super()._check_variables(reader)
        if self._others and (self._data is not None or self._temperature != 1):
            raise ValueError(
                f"PyMC's steps for {self._others} would know nothing of data= or temperature=, and "
                "so sample another posterior. Name all free variables: vars=model.free_RVs."
            )
        own = [var.name for var in self._vars if "float" not in var.dtype]
        if own and self._chosen.proposal != "hmc":
            raise ValueError(
                f'{type(self).__name__} updates the discrete {own} only with proposal="hmc" and '
                'proxy="taylor". Pass those, or leave these variables out of vars.'
            )
        if tied := [name for name in reader.tied() if name in own]:
            raise NotTallError(
                f"The entries of the discrete {tied} are tied to each other, and the step changes "
                "one at a time. Leave them out of vars, and give them a step that fits."
            )

    def _new_recipe(self, setup: Setup, rng: np.random.Generator) -> Recipe:
        if setup.proxy.n_exact == setup.proxy.n_rows and setup.fit.way:
            return FullPassRecipe(setup, self._chosen.target, self._held)
        return MetropolisRecipe(setup, self._chosen, rng, self._held)

    def _recipe_with_test(self) -> Recipe:
        """Return the chains that the step would run if it had to use its own test."""
        if isinstance(self._recipe, MetropolisRecipe) and not self._recipe.setup.proxy.cells:
            return self._recipe.with_test(self._chosen.test)
        setup, needs = self._recipe.setup, self._needs._replace(full_passes=False)
        with quietly():
            job = Job.of(setup.model, needs, 1 / setup.proxy.tempering)
            return MetropolisRecipe(set_up(job), self._chosen, job.rng)

    def _is_sound(self, trial: Trial) -> bool:
        at_best = (trial.acceptance + _LUCK / trial.steps**0.5) / self._chosen.acceptance
        if self._chosen.proposal != "hmc" or isinstance(self._recipe, FullPassRecipe):
            return True
        return at_best >= _POOR_ACCEPTANCE and not self._recipe.setup.proxy.damping

    def _why_read_all(self, trial: Trial) -> str | None:
        proxy = self._recipe.setup.proxy
        if isinstance(self._recipe, FullPassRecipe) or not proxy.n_rows:
            return None
        if not self._is_sound(trial):
            return "the proxy fits this posterior badly"
        passes = (
            trial.rows_per_draw
            / (self._fixed_steps or 1)
            / proxy.n_rows
            / max(trial.acceptance, _LUCK)
        )
        if passes > _FEWEST_GRADIENTS and not self._recipe.setup.fit.pilot.effort.jumps:
            return f"with a proxy, a draw would cost {passes:.0f} passes"
        return None

    def _warning(self, trial: Trial) -> str | None:
        if not self._is_sound(trial):
            return (
                f"The proxy fits this posterior badly: a trial run accepted {trial.acceptance:.0%} "
                "of its proposals. Chains will mix slowly and may miss the tails. Use ExactMH "
                "with its defaults and the rows in memory, or NUTS."
            )
        return super()._warning(trial)
