"""A Metropolis chain: all that its methods share, which is all but the acceptance test."""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from pymc_tall.kernels.accept.acceptance import Move
from pymc_tall.kernels.accept.decision import Decision, Test
from pymc_tall.kernels.propose.proposal import Proposal, State
from pymc_tall.proxy.residuals import Point, Residuals


class MetropolisChain:
    """Propose on the proxy posterior, then let a test decide on the residuals, if there are any."""

    log_share: Callable[[np.ndarray], float] | None = None

    def __init__(
        self,
        residuals: Residuals,
        proposal: Proposal,
        tests: tuple[Test | None, Test | None],
        theta: np.ndarray,
        rng: np.random.Generator,
        threads: int = 1,
    ) -> None:
        """The ``tests`` are for tuning, and for after it."""
        self.residuals, self.proposal, self._rng, self._threads = residuals, proposal, rng, threads
        (self.tuning_test, self.test), self._tuning = tests, True
        self.density, self._direct_rows = residuals.density, residuals.proxy.n_merged
        self._state: State = State(theta + np.nan, np.nan, theta)
        if not self.move_to(theta):
            raise ValueError("The chain's initial point has no finite log-density.")

    @property
    def theta(self) -> np.ndarray:
        """The current θ."""
        return self._state.theta

    def move_to(self, theta: np.ndarray) -> bool:
        """Go to θ, if that is possible, and say whether it is."""
        if np.array_equal(theta, self.theta):
            return True
        state = State.at(self.density, theta)
        if possible := math.isfinite(state.logp):
            self._state = state
            if self.test:
                self.point = self.residuals.point(state)
        return possible

    def _proposed(self) -> tuple[State | None, float, dict[str, Any]]:
        """Return a new state, if there is a possible one; its Hastings term; and the stats."""
        state, log_hastings, evaluations, stats = self.proposal.propose(self._state, self._rng)
        self.residuals.rows_read += evaluations * self._direct_rows
        stays = state.logp == self._state.logp and np.array_equal(state.theta, self.theta)
        is_barred = not math.isfinite(state.logp + log_hastings)
        if self.log_share and not (stays or is_barred):  # a stage of delayed acceptance
            change = self.log_share(state.theta) - self.log_share(self.theta)
            is_barred = not -self._rng.standard_exponential() < change
        return None if stays or is_barred else state, log_hastings, stats

    def _move(self, state: State, log_hastings: float) -> Move:
        proposed = self.residuals.point(state)
        return Move(self.point, proposed, proposed.known - self.point.known + log_hastings)

    def propose(self) -> Move | None:
        """Return a move that awaits a test, if the proposal makes one."""
        state, log_hastings, _ = self._proposed()
        return state and self._move(state, log_hastings)

    def advance(self, steps: int) -> dict[str, Any]:
        """Take some Metropolis steps, and return the stats of the draw that they make."""
        residuals, accepted, n_steps, diverging = self.residuals, 0, 0, False
        test = self.tuning_test if self._tuning else self.test
        residuals.rows_read = residuals.full_passes = 0
        with self.proposal.threads(self._threads):
            for _ in range(steps):
                state, log_hastings, stats = self._proposed()
                n_steps += stats["n_steps"]
                diverging |= stats.get("diverging", False)
                if state and test:
                    move = self._move(state, log_hastings)
                    state = state if test(Decision(move, residuals, self._rng)) else None
                    self.point = cast(Point, move.proposed) if state else self.point
                self._state, accepted = state or self._state, accepted + bool(state)
                if self._tuning:
                    self.proposal.tune(self._state, bool(state))
        if "diverging" in stats:
            stats["diverging"] = diverging
        passes = residuals.full_passes if test else residuals.rows_read // max(residuals.n, 1)
        return stats | {
            "rows_read": residuals.rows_read,
            "full_passes": passes,
            "accepted": accepted / steps,
            "step_size": self.proposal.step_size,
            "n_steps": n_steps,
        }

    def stop_tuning(self) -> None:
        """Freeze the proposal."""
        self._tuning = False
        self.proposal.stop_tuning()
