"""What the Metropolis methods share: all but the acceptance test."""

from typing import Any

import numpy as np

from pymc_tall.kernels.acceptance import AcceptanceTest, Move
from pymc_tall.kernels.metric import Metric
from pymc_tall.kernels.proposal import Hamiltonian, Proposal, State
from pymc_tall.kernels.random_walk import RandomWalk
from pymc_tall.proxy.first_stage import FirstStage, choose_first_stage
from pymc_tall.proxy.residuals import Residuals
from pymc_tall.steps import arguments
from pymc_tall.steps.base import STATS, TallStep
from pymc_tall.steps.forecast import Trial

_POOR_ACCEPTANCE = 0.3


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

    @property
    def theta(self) -> np.ndarray:
        """The current θ."""
        return self.point.state.theta

    def advance(self, steps: int) -> dict[str, Any]:
        """Take some Metropolis steps, and return the stats of the draw that they make."""
        residuals, accepted, n_steps, diverging = self.residuals, 0, 0, False
        residuals.rows_read = residuals.full_passes = 0
        for _ in range(steps):
            state, log_hastings, evaluations, stats = self.proposal.propose(
                self.point.state, self._rng
            )
            residuals.rows_read += evaluations * self._exact_rows
            n_steps += stats["n_steps"]
            diverging |= stats.get("diverging", False)
            moved = False
            if np.isfinite(state.logp + log_hastings):
                proposed = residuals.point(state)
                known = proposed.known - self.point.known + log_hastings
                if moved := self.test.accepts(Move(self.point, proposed, known)):
                    self.point = proposed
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
    """A subclass supplies ``_test`` and ``_guarantee``."""

    def __init__(
        self,
        vars: Any = None,
        *,
        proposal: str = "hmc",
        proxy: str | None = "taylor",
        proposal_scale: float | None = None,
        **shared: Any,
    ) -> None:
        arguments.choice("proposal", proposal, ("hmc", "random_walk"))
        self._taylor = arguments.choice("proxy", proxy, ("taylor", None)) is not None
        if proposal_scale is not None:
            proposal_scale = arguments.number("proposal_scale", proposal_scale)
        if proposal == "hmc" and (proxy is None or proposal_scale is not None):
            proposal = "random_walk"
        self._proposal, self._scale = proposal, proposal_scale
        self._stage = FirstStage()
        if proposal == "hmc":
            self._most_steps = 10
            self._declare_stats(STATS | {"diverging": (bool, []), "energy": (np.float64, [])})
        super().__init__(vars, **shared)

    def _test(self, residuals: Residuals, rng: np.random.Generator) -> AcceptanceTest:
        raise NotImplementedError

    def _prepare(self, rng: np.random.Generator) -> None:
        if self._proposal == "hmc":
            self._stage = choose_first_stage(self._proxy, rng)

    def _first_steps(self) -> int:
        d = len(self._proxy.split.parameters.initial)
        return 1 if self._proposal == "hmc" else min(2 * d + 1, self._most_steps)

    def _new_chain(self, theta: np.ndarray, rng: np.random.Generator) -> MetropolisChain:
        residuals = Residuals(self._proxy, self._stage.power)
        proposal = self._new_proposal(residuals)
        return MetropolisChain(residuals, proposal, self._test(residuals, rng), theta, rng)

    def _new_proposal(self, residuals: Residuals) -> Proposal:
        pilot, density = self._proxy.pilot, residuals.density
        d = pilot.thetas.shape[1]
        if self._proposal == "hmc":
            _, repeats, caution = self._stage
            window = max(300, 3 * d)
            return Hamiltonian(density, pilot.metric, pilot.step_size, window, repeats, caution)
        if self._scale is not None:
            return RandomWalk(density, Metric.diagonal(np.ones(d)), self._scale, None)
        return RandomWalk(density, pilot.metric, 2.38 / np.sqrt(d), 0.234 + 0.2 / d)

    def _details(self) -> list[tuple[str, str]]:
        power, repeats, _ = self._stage
        hmc = f"NUTS × {repeats} on the proxy posterior, at the power {power:.3f}"
        return [("proposal", hmc if self._proposal == "hmc" else self._proposal.replace("_", " "))]

    def _doubts(self, trial: Trial) -> str | None:
        # Allow for the luck of a short trial.
        if self._proposal == "hmc" and trial.acceptance + 0.4 / trial.steps**0.5 < _POOR_ACCEPTANCE:
            return (
                f"The proxy fits this posterior badly: a trial run accepted {trial.acceptance:.0%} "
                "of its proposals. Chains will mix slowly and may miss the tails. Use NUTS."
            )
        return super()._doubts(trial)
