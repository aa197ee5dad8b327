"""A chain whose density reads all rows. It leaves nothing to be tested."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from pymc_tall.chains.life import Recipe
from pymc_tall.fit.result import Setup
from pymc_tall.kernels.propose.basis import Basis
from pymc_tall.kernels.propose.proposal import Effort, State
from pymc_tall.kernels.propose.split_hmc import SplitHamiltonian
from pymc_tall.kernels.threaded import Threaded

SPLIT_TUNING = 30  # draws: enough to part the chains, and to follow a target_accept
_NUTS_TUNING = 200  # draws: two windows for the steps a draw
_MOST_STEPS = 10  # in a draw; a posterior that needs more will show it in R-hat


def split_proposal(setup: Setup, effort: Effort, threads: int) -> SplitHamiltonian:
    """Return split HMC on the density of a set-up whose pilot has a ``Basis``."""
    pilot, proxy = setup.fit.pilot, setup.proxy
    density = Threaded(setup.density(), len(proxy.region.anchor), proxy.kind.expands, threads)
    return SplitHamiltonian(density, pilot.metric, pilot.step_size, effort.turns, effort.target)


class FullPassChain:
    """Each proposal is a whole step for the true posterior."""

    def __init__(
        self, setup: Setup, proposal: Any, theta: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._proxy, self._proposal, self._rng, self._tuning = setup.proxy, proposal, rng, True
        is_split = isinstance(proposal, SplitHamiltonian)
        self._threads: AbstractContextManager = proposal.density if is_split else nullcontext()
        self._density = setup.density()
        if not self.move_to(theta):
            raise ValueError("The chain's initial point has no finite log-density.")

    @property
    def theta(self) -> np.ndarray:
        """The current θ."""
        return self._state.theta

    def move_to(self, theta: np.ndarray) -> bool:
        """Go to θ, if that is possible, and say whether it is."""
        state = State.at(self._density, theta)
        if possible := bool(np.isfinite(state.logp)):
            self._state = state
        return possible

    def advance(self, steps: int) -> dict[str, Any]:
        """Take some steps, and return the stats of the draw that they make."""
        accepted, n_steps, diverging = 0, 0, False
        with self._threads:
            for _ in range(steps):
                state, _, evaluations, stats = self._proposal.propose(self._state, self._rng)
                accepted += (moved := state.logp != self._state.logp)
                self._state, n_steps = state, n_steps + evaluations
                diverging |= stats["diverging"]
                if self._tuning:
                    self._proposal.tune(state, moved)
        rows = n_steps * self._proxy.n_merged
        return stats | {
            "rows_read": rows,
            "full_passes": rows // self._proxy.n_rows,
            "accepted": accepted / steps,
            "step_size": self._proposal.step_size,
            "n_steps": n_steps,
            "diverging": diverging,
        }

    def stop_tuning(self) -> None:
        """Freeze the proposal."""
        self._tuning = False
        self._proposal.stop_tuning()


class FullPassRecipe(Recipe):
    """``target`` is the user's target_accept, if any."""

    most_steps = _MOST_STEPS

    def __init__(self, setup: Setup, target: float | None, held: np.ndarray | None = None) -> None:
        self.setup, self.held, effort = setup, held, setup.fit.pilot.effort
        self._effort = effort._replace(target=target or effort.target)
        self._is_split = isinstance(setup.fit.pilot.metric, Basis)
        self.first_steps = effort.repeats
        # Or else the pilot mixed slowly, and may not have arrived; or other methods are tuning.
        if effort.repeats == effort.turns == 1 and held is None:
            self.tuning_draws = SPLIT_TUNING if self._is_split else _NUTS_TUNING

    def chain(self, theta: np.ndarray, rng: np.random.Generator) -> FullPassChain:
        """Return a chain at θ."""
        setup, pilot = self.setup, self.setup.fit.pilot
        if self._is_split:
            return FullPassChain(
                setup, split_proposal(setup, self._effort, self.threads), theta, rng
            )
        proposal = pilot.hamiltonian(setup.density(), 2 * _NUTS_TUNING, self._effort, self.held)
        return FullPassChain(setup, proposal, theta, rng)

    def details(self) -> list[tuple[str, str]]:
        """Return the proposal's line of the plan."""
        return [
            ("proposal", f"{'split HMC' if self._is_split else 'NUTS'} on the posterior itself")
        ]
