"""What a method supplies: its chains, and the settings that they all start from."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from pymc_tall.fit.result import Setup
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.optimise import climb, objective_of
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.rows.memory import THREADS


class Chain(Protocol):
    """What a method does for one chain in one mode. It starts out tuning."""

    density: Density  # in whose coordinates it moves
    log_share: Callable[[np.ndarray], float] | None  # of the density at θ, that is its mode's

    @property
    def theta(self) -> np.ndarray:
        """The current θ."""

    def move_to(self, theta: np.ndarray) -> bool:
        """Go to θ, if that is possible, and say whether it is."""

    def advance(self, steps: int) -> dict[str, Any]:
        """Take some steps, and return the stats of the draw that they make."""

    def stop_tuning(self) -> None:
        """Freeze all settings."""


class Recipe:
    """The settings that all chains of a method start from. It is the one way to build a chain."""

    setup: Setup
    tuned = True  # whether tuning chooses the proposal's size
    correlation = 0.45  # between draws, that tuning aims at: an ESS near 1,500 from 4 × 1,000
    first_steps, fewest_steps, most_steps = 1, 1, 1000  # in a draw; more would seem like a hang
    tuning_draws = math.inf  # after so many, a dispersed chain is tuned, and stands still
    threads = THREADS  # that a chain may use
    held: np.ndarray | None = None  # marks what other step methods move

    def chain(self, theta: np.ndarray, rng: np.random.Generator) -> Chain:
        """Return a chain at θ."""
        raise NotImplementedError

    def start(self, rng: np.random.Generator) -> np.ndarray:
        """Return a start that no other chain has, and that owes the pilot nothing in its indicators."""
        setup, pilot, density = self.setup, self.setup.pilot, self.setup.density()
        theta = setup.way.start(setup, rng)
        if not setup.unsettled:
            return theta
        (places, draws, refitted), own = setup.unsettled, theta.copy()
        own[places] = draws[rng.integers(len(draws), size=len(places)), np.arange(len(places))]
        if len(refitted):
            own = climb(objective_of(density), own, refitted, rng)[0]
        if (state := State.at(density, own)).logp == -math.inf:
            return theta
        proposal = pilot.proposal(density)
        for _ in range(10):  # with no test, so that the way to the posterior costs no pass
            state = proposal.propose(state, rng).state
        return state.theta

    def afford(self, steps: float) -> None:
        """Learn how many steps make the dearest draw that anybody would wait for."""

    def thin(self, correlation_time: float) -> int:
        """Take in what a trial run has measured, and return the steps a draw that chains begin with."""
        return self.first_steps

    def dispersed(self, rng: np.random.Generator) -> Chain:
        """Return a chain at a start of its own."""
        return self.chain(self.start(rng), rng)

    def details(self) -> list[tuple[str, str]]:
        """Return the method's lines of the plan."""
        return []

    def guarantee(self) -> str | None:
        """Return the guarantee, if it is not the one that the method claims."""
        return None

    def is_sound(self, acceptance: float) -> bool:
        """Say whether chains that accept so often can be relied on to mix."""
        return True

    def refills(self) -> float:
        """Return the passes made so far just to fetch random rows."""
        proxy = self.setup.proxy
        return sum(term.rows.refills * term.rows.n / proxy.n_rows for term in proxy.terms)
