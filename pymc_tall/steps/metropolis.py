"""What the Metropolis methods share: all but the acceptance test."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pymc_tall.fit.first_stage import choose_effort, choose_power
from pymc_tall.kernels.accept.acceptance import AcceptanceTest, Move
from pymc_tall.kernels.propose.langevin import Langevin
from pymc_tall.kernels.propose.metric import Metric
from pymc_tall.kernels.propose.proposal import Effort, Hamiltonian, Proposal, State
from pymc_tall.kernels.propose.random_walk import RandomWalk
from pymc_tall.proxy.gradient import StochasticGradient
from pymc_tall.proxy.residuals import Residuals
from pymc_tall.steps import arguments
from pymc_tall.steps.base import STATS, TallStep
from pymc_tall.steps.forecast import Trial

ASSUMES_BOUNDS = "that the bounds hold; each row that is read is checked against its own"
_POOR_ACCEPTANCE = 0.5
_LANGEVIN_BATCH = 100


class MetropolisChain:
    """Propose on the proxy posterior, then let a test decide on the residuals."""

    def __init__(
        self,
        residuals: Residuals,
        proposal: Proposal,
        test: AcceptanceTest,
        theta: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.residuals, self.proposal, self.test, self._rng = residuals, proposal, test, rng
        self.point = residuals.point(State.at(residuals.density, theta))
        if not np.isfinite(self.point.known):
            raise ValueError("The chain's initial point has no finite log-density.")
        self._exact_rows = residuals.proxy.n_merged
        self._tuning = True
        self.tuning_test = test

    @property
    def theta(self) -> np.ndarray:
        """The current θ."""
        return self.point.state.theta

    def propose(self) -> tuple[Move | None, dict[str, Any]]:
        """Return a move, or None if it is to an impossible point; and the proposal's stats."""
        state, log_hastings, evaluations, stats = self.proposal.propose(self.point.state, self._rng)
        self.residuals.rows_read += evaluations * self._exact_rows
        if not math.isfinite(state.logp + log_hastings):
            return None, stats
        proposed = self.residuals.point(state)
        return Move(self.point, proposed, proposed.known - self.point.known + log_hastings), stats

    def advance(self, steps: int) -> dict[str, Any]:
        """Take some Metropolis steps, and return the stats of the draw that they make."""
        residuals, accepted, n_steps, diverging = self.residuals, 0, 0, False
        test = self.tuning_test if self._tuning else self.test
        residuals.rows_read = residuals.full_passes = 0
        for _ in range(steps):
            move, stats = self.propose()
            n_steps += stats["n_steps"]
            diverging |= stats.get("diverging", False)
            if moved := bool(move and test.accepts(move)):
                self.point = move.proposed  # type: ignore[union-attr, assignment]
                accepted += 1
            if self._tuning:
                self.proposal.tune(self.point.state, moved)
        if "diverging" in stats:
            stats["diverging"] = diverging
        return stats | {
            "rows_read": residuals.rows_read,
            "full_passes": residuals.full_passes,
            "accepted": accepted / steps,
            "step_size": self.proposal.step_size,
            "n_steps": n_steps,
        }

    def stop_tuning(self) -> None:
        """Freeze the proposal."""
        self._tuning = False
        self.proposal.stop_tuning()


class MetropolisStep(TallStep):
    """A subclass supplies ``_test`` and ``_claims``."""

    _noisy_test = False  # whether tight bounds on large residuals make the test reject at random
    _acceptance = 1.0  # how often the test accepts, relative to the rule of Metropolis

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
        self._taylor = arguments.choice("proxy", proxy, ("taylor", None)) is not None
        if proposal_scale is not None:
            proposal_scale = arguments.number("proposal_scale", proposal_scale)
        if proposal == "hmc" and (proxy is None or proposal_scale is not None):
            proposal = "random_walk"
        self._proposal, self._scale = proposal, proposal_scale
        self._recentre = proposal_scale is None  # a fixed scale is in the model's coordinates
        if target_accept is not None:
            target_accept = arguments.number("target_accept", target_accept, below=1)
        self._effort, self._target = Effort(), target_accept
        self._power, self._tuned = 1.0, proposal_scale is None
        if proposal == "hmc":
            self._most_steps = 10
            self.default_tune_steps = 200  # the pilot runs have tuned this very proposal
            self._declare_stats(STATS | {"diverging": (bool, []), "energy": (np.float64, [])})
        super().__init__(vars, **shared)

    def _test(self, residuals: Residuals, rng: np.random.Generator) -> AcceptanceTest:
        raise NotImplementedError

    def _prepare(self, rng: np.random.Generator) -> None:
        if self._proposal == "hmc":
            effort = choose_effort(self._proxy, rng)
            self._effort = effort._replace(target=self._target or effort.target)
            self._power = choose_power(self._proxy, rng)

    def _first_steps(self) -> int:
        d = len(self._proxy.split.parameters.initial)
        return 1 if self._proposal == "hmc" else min(2 * d + 1, self._most_steps)

    def _new_chain(self, theta: np.ndarray, rng: np.random.Generator) -> MetropolisChain:
        residuals = Residuals(self._proxy, self._power, self._noisy_test and not self._taylor)
        proposal = self._new_proposal(residuals, rng)
        return MetropolisChain(residuals, proposal, self._test(residuals, rng), theta, rng)

    def _new_proposal(self, residuals: Residuals, rng: np.random.Generator) -> Proposal:
        pilot, density = self._proxy.pilot, residuals.density
        d = pilot.thetas.shape[1]
        if self._proposal == "hmc":
            return Hamiltonian(
                density, pilot.metric, pilot.step_size, max(300, 3 * d), self._effort
            )
        # The sizes and acceptance rates that are best for a Gaussian (Roberts & Rosenthal 2001).
        is_walk = self._proposal == "random_walk"
        size, rate = (2.38 / d**0.5, 0.234 + 0.2 / d) if is_walk else (1.65 / d ** (1 / 6), 0.574)
        settings: tuple[Metric, float, float | None] = pilot.metric, size, self._acceptance * rate
        if self._scale is not None:
            settings = Metric.diagonal(np.ones(d)), self._scale, None
        if is_walk:
            return RandomWalk(density, *settings)
        gradient = StochasticGradient(self._proxy, _LANGEVIN_BATCH, rng)

        def new_gradient() -> Callable[[np.ndarray], np.ndarray]:
            residuals.rows_read += gradient.size
            return partial(gradient.at, batch=gradient.reserve(1).start)

        return Langevin(density, *settings, new_gradient)

    def _details(self) -> list[tuple[str, str]]:
        hmc = (
            f"NUTS × {self._effort.repeats} on the proxy posterior, at the power {self._power:.3f}"
        )
        return [("proposal", hmc if self._proposal == "hmc" else self._proposal.replace("_", " "))]

    def _doubts(self, trial: Trial) -> str | None:
        # Allow for the luck of a short trial.
        at_best = trial.acceptance + 0.4 / trial.steps**0.5
        poor = at_best < self._acceptance * _POOR_ACCEPTANCE or self._proxy.polynomial.damping.any()
        if self._proposal == "hmc" and poor:
            return (
                f"The proxy fits this posterior badly: a trial run accepted {trial.acceptance:.0%} "
                "of its proposals. Chains will mix slowly and may miss the tails. Use NUTS."
            )
        return super()._doubts(trial)
