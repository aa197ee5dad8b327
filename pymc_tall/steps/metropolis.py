"""The arguments and warnings that the Metropolis methods share."""

from typing import Any

import numpy as np

from pymc_tall.chains.metropolis import Method, MetropolisRecipe
from pymc_tall.fit.result import Setup
from pymc_tall.steps import arguments
from pymc_tall.steps.base import STATS, TallStep
from pymc_tall.steps.forecast import Trial

ASSUMES_BOUNDS = "that the bounds hold; each row that is read is checked against its own"
_POOR_ACCEPTANCE = 0.5  # a sound proxy gives over 0.7
_LUCK = 0.4  # the sd of one decision, to allow for the luck of a short trial


class MetropolisStep(TallStep):
    """A subclass supplies ``_method`` and ``_claims``."""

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
        self._needs = self._needs._replace(taylor=taylor, recentre=proposal_scale is None)
        self._chosen = self._method(proposal)._replace(
            proposal=proposal, scale=proposal_scale, target=target_accept
        )
        if proposal == "hmc":
            self.default_tune_steps = 200  # the pilot runs have tuned this very proposal
            self._declare_stats(STATS | {"diverging": (bool, []), "energy": (np.float64, [])})
        super().__init__(vars, **shared)

    def _method(self, proposal: str) -> Method:
        raise NotImplementedError

    def _new_recipe(self, setup: Setup, rng: np.random.Generator) -> MetropolisRecipe:
        return MetropolisRecipe(setup, self._chosen, rng)

    def _warning(self, trial: Trial) -> str | None:
        at_best = (trial.acceptance + _LUCK / trial.steps**0.5) / self._chosen.acceptance
        if self._chosen.proposal == "hmc" and (
            at_best < _POOR_ACCEPTANCE or self._recipe.setup.proxy.damping
        ):
            return (
                f"The proxy fits this posterior badly: a trial run accepted {trial.acceptance:.0%} "
                "of its proposals. Chains will mix slowly and may miss the tails. Use NUTS."
            )
        return super()._warning(trial)
