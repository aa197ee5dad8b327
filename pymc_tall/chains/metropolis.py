"""A Metropolis chain: all that its methods share, which is all but the acceptance test."""

import math
from collections.abc import Callable
from copy import copy, deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pymc_tall.chains.full_pass import SPLIT_TUNING, split_proposal
from pymc_tall.chains.gradient import StochasticGradient
from pymc_tall.chains.life import Recipe
from pymc_tall.fit.first_stage import choose_effort, choose_power
from pymc_tall.fit.result import Setup
from pymc_tall.kernels.accept.acceptance import Move
from pymc_tall.kernels.accept.decision import Decision, Test
from pymc_tall.kernels.accept.squeeze import squeeze_test
from pymc_tall.kernels.propose.basis import Basis
from pymc_tall.kernels.propose.langevin import Langevin
from pymc_tall.kernels.propose.metric import Metric
from pymc_tall.kernels.propose.proposal import Effort, Proposal, State
from pymc_tall.kernels.propose.random_walk import RandomWalk
from pymc_tall.proxy.residuals import Residuals

_LANGEVIN_BATCH = 100  # with a control variate, its noise is small beside the proposal's
_FIRST_WINDOW = 300  # draws; a shorter one would fit a worse metric than the pilot's
_MOST_HMC_STEPS = 10  # a draw that needs more has a poor proxy, and is warned of


class Method(NamedTuple):
    """What tells one Metropolis method from another."""

    test: Test  # each chain gets a copy, so it may keep state
    proposal: str = "hmc"
    scale: float | None = None  # of a walk that is not tuned
    target: float | None = None  # NUTS's target_accept
    tuning_test: Test | None = None  # a cheaper test for the draws that are not kept
    noisy: bool = False  # whether tight bounds on large residuals make the test reject at random
    acceptance: float = 1.0  # how often the test accepts, relative to the rule of Metropolis


class MetropolisChain:
    """Propose on the proxy posterior, then let a test decide on the residuals."""

    def __init__(
        self,
        residuals: Residuals,
        proposal: Proposal,
        test: Test,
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

    def move_to(self, theta: np.ndarray) -> bool:
        """Go to θ, if that is possible, and say whether it is."""
        if np.array_equal(theta, self.theta):
            return True
        state = State.at(self.residuals.density, theta)
        if possible := math.isfinite(state.logp):
            self.point = self.residuals.point(state)
        return possible

    def propose(self) -> tuple[Move | None, dict[str, Any]]:
        """Return a move, or None if it stays put or is impossible; and the proposal's stats."""
        state, log_hastings, evaluations, stats = self.proposal.propose(self.point.state, self._rng)
        self.residuals.rows_read += evaluations * self._exact_rows
        if state is self.point.state or not math.isfinite(state.logp + log_hastings):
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
            if moved := bool(move and test(Decision(move, residuals, self._rng))):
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


class MetropolisRecipe(Recipe):
    """Chooses the first stage once, for all chains."""

    def __init__(
        self, setup: Setup, method: Method, rng: np.random.Generator, held: np.ndarray | None = None
    ) -> None:
        if setup.proxy.cells:
            method = method._replace(test=squeeze_test, tuning_test=None)
        self.held = held
        self.setup, self.method, self.tuned = setup, method, method.scale is None
        self._effort, self._power = Effort(), 1.0
        self._is_split = isinstance(setup.fit.pilot.metric, Basis)
        if self._is_split:  # among so many parameters, a lower power would widen none
            effort, self.tuning_draws = setup.fit.pilot.effort, SPLIT_TUNING
            self._effort = effort._replace(target=method.target or effort.target)
            self.first_steps = effort.repeats
        elif method.proposal == "hmc":
            effort, self.most_steps = choose_effort(setup, rng), _MOST_HMC_STEPS
            self._effort = effort._replace(target=method.target or effort.target)
            self._power = 1.0 if setup.proxy.cells else choose_power(setup, rng)
        else:  # a walk needs about 2d steps to forget its start
            self.first_steps = min(2 * setup.fit.pilot.thetas.shape[1] + 1, self.most_steps)

    def with_test(self, test: Test) -> "MetropolisRecipe":
        """Return the same first stage before another test."""
        new = copy(self)
        new.method = self.method._replace(test=test)
        return new

    def chain(self, theta: np.ndarray, rng: np.random.Generator) -> MetropolisChain:
        """Return a chain at θ."""
        proxy, method, power = self.setup.proxy, self.method, self._power
        residuals = Residuals(
            proxy, self.setup.density(power), power, method.noisy and not proxy.kind.expands
        )
        proposal = self._new_proposal(residuals, rng)
        chain = MetropolisChain(residuals, proposal, deepcopy(method.test), theta, rng)
        if method.tuning_test:
            chain.tuning_test = method.tuning_test
        return chain

    def _new_proposal(self, residuals: Residuals, rng: np.random.Generator) -> Proposal:
        pilot, density = self.setup.fit.pilot, residuals.density
        method, d = self.method, pilot.thetas.shape[1]
        if self._is_split:
            return split_proposal(self.setup, self._effort, 1)
        if method.proposal == "hmc":
            window = max(_FIRST_WINDOW, 3 * d)  # a dense metric needs more draws than parameters
            return pilot.hamiltonian(density, window, self._effort, self.held)
        # The sizes and acceptance rates that are best for a Gaussian (Roberts & Rosenthal 2001).
        is_walk = method.proposal == "random_walk"
        size, rate = (2.38 / d**0.5, 0.234 + 0.2 / d) if is_walk else (1.65 / d ** (1 / 6), 0.574)
        settings: tuple[Metric, float, float | None] = pilot.metric, size, method.acceptance * rate
        if method.scale is not None:
            settings = Metric.diagonal(np.ones(d)), method.scale, None
        if self.held is not None:
            settings = settings[0].holding(self.held), *settings[1:]
        if is_walk:
            return RandomWalk(density, *settings)
        gradient = StochasticGradient(self.setup, _LANGEVIN_BATCH, rng)

        def new_gradient() -> Callable[[np.ndarray], np.ndarray]:
            residuals.rows_read += gradient.size
            return partial(gradient.at, batch=gradient.reserve(1).start)

        return Langevin(density, *settings, new_gradient)

    def details(self) -> list[tuple[str, str]]:
        """Return the proposal's line of the plan."""
        if self._is_split:
            return [("proposal", "split HMC on the proxy posterior")]
        if self.method.proposal != "hmc":
            return [("proposal", self.method.proposal.replace("_", " "))]
        power = f"at the power {self._power:.3f}"
        return [("proposal", f"NUTS × {self._effort.repeats} on the proxy posterior, {power}")]
