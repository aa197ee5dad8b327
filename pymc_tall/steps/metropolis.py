"""The arguments and warnings that the Metropolis methods share."""

from typing import Any

import numpy as np

from pymc_tall._errors import NotTallError
from pymc_tall.chains.metropolis_recipe import Method, MetropolisRecipe
from pymc_tall.chains.trial import Trial
from pymc_tall.fit.result import Setup
from pymc_tall.fit.ways import WAYS
from pymc_tall.model.reader import ModelReader
from pymc_tall.steps import arguments
from pymc_tall.steps.base import STATS, TallStep

ASSUMES_BOUNDS = "that the bounds hold; each row that is read is checked against its own"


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
        way = arguments.choice("way", self._needs.way, ("auto", *(way.name for way in WAYS)))
        if proposal != "hmc" and way not in ("auto", "proxy"):
            raise ValueError(f"way={way!r} needs the default proposal, proxy and proposal_scale.")
        self._needs = self._needs._replace(
            taylor=taylor,
            recentre=proposal_scale is None,  # a fixed scale is in the model's coordinates
            hamiltonian=proposal == "hmc",
            nuts=target_accept is not None,
            way=way if proposal == "hmc" else "proxy",
        )
        self._chosen = self._method(proposal)._replace(
            proposal=proposal, scale=proposal_scale, target=target_accept
        )
        if proposal == "hmc":
            self.default_tune_steps = 200  # the pilot runs have tuned this very proposal
            self._declare_stats(STATS | {"diverging": (bool, []), "energy": (np.float64, [])})
        super().__init__(vars, **shared)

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
        own = [x.name for x in self._vars if "float" not in x.dtype and x not in reader.latent]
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

    def _new_recipe(self, setup: Setup, rng: np.random.Generator) -> MetropolisRecipe:
        return self._chosen.recipe(setup, rng, self._held)

    def _warning(self, trial: Trial) -> str | None:
        if not trial.is_sound:
            return (
                f"The proxy fits this posterior badly: a trial run accepted {trial.acceptance:.0%} "
                "of its proposals. Chains will mix slowly and may miss the tails. Use ExactMH "
                "with its defaults and the rows in memory, or NUTS."
            )
        return super()._warning(trial)
