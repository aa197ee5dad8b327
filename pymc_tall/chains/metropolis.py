"""A Metropolis chain: all that its methods share, which is all but the acceptance test."""

import math
from collections.abc import Callable
from copy import copy, deepcopy
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from pymc_tall.chains.gradient import StochasticGradient
from pymc_tall.chains.recipe import Recipe
from pymc_tall.fit.result import Setup
from pymc_tall.kernels.accept.acceptance import Move
from pymc_tall.kernels.accept.decision import Decision, Test
from pymc_tall.kernels.propose.langevin import Langevin
from pymc_tall.kernels.propose.metric import DenseMetric
from pymc_tall.kernels.propose.proposal import Proposal, State
from pymc_tall.kernels.propose.random_walk import RandomWalk
from pymc_tall.proxy.residuals import Point, Residuals

_LANGEVIN_BATCH = 100  # with a control variate, its noise is small beside the proposal's


class Method(NamedTuple):
    """What tells one Metropolis method from another."""

    test: Test  # each chain gets a copy, so it may keep state
    proposal: str = "hmc"
    scale: float | None = None  # of a walk that is not tuned
    target: float | None = None  # NUTS's target_accept
    tuning_test: Test | None = None  # a cheaper test for the draws that are not kept
    noisy: bool = False  # whether tight bounds on large residuals make the test reject at random
    acceptance: float = 1.0  # how often the test accepts, relative to the rule of Metropolis
    guarantee: str | None = None  # of the test, if the step does not claim it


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
        self._exact_rows = residuals.proxy.n_merged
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
        state = State.at(self.residuals.density, theta)
        if possible := math.isfinite(state.logp):
            self._state = state
            if self.test:
                self.point = self.residuals.point(state)
        return possible

    def _proposed(self) -> tuple[State | None, float, dict[str, Any]]:
        """Return a new state, if there is a possible one; its Hastings term; and the stats."""
        state, log_hastings, evaluations, stats = self.proposal.propose(self._state, self._rng)
        self.residuals.rows_read += evaluations * self._exact_rows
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
        return stats | {
            "rows_read": residuals.rows_read,
            "full_passes": residuals.full_passes
            if test
            else residuals.rows_read // max(residuals.n, 1),
            "accepted": accepted / steps,
            "step_size": self.proposal.step_size,
            "n_steps": n_steps,
        }

    def stop_tuning(self) -> None:
        """Freeze the proposal."""
        self._tuning = False
        self.proposal.stop_tuning()


class MetropolisRecipe(Recipe):
    """Joins a method's test to the proposal that set-up has tuned."""

    def __init__(
        self, setup: Setup, method: Method, rng: np.random.Generator, held: np.ndarray | None = None
    ) -> None:
        self.setup, self.method, self.tuned, self.held = setup, method, method.scale is None, held
        self._power, pilot = 1.0, setup.pilot
        if method.proposal == "hmc":
            # Repeats, jumps of effects and carried moves each make a step several times dearer.
            price = (1 + pilot.effort.repeats) / 2 * (3 if pilot.bimodal or pilot.funnel else 1)
            self.most_steps = max(round(setup.way.most_steps / price), 1)
            self._power = setup.way.power(setup, rng)
            self.tuning_draws = setup.way.tuning_draws(setup) if held is None else math.inf
        else:  # a walk needs about 2d steps to forget its start
            self.first_steps = min(2 * pilot.thetas.shape[1] + 1, self.most_steps)

    def afford(self, steps: float) -> None:
        """Where Hamiltonian steps are that dear, a low ESS is better than a run without end."""
        if self.method.proposal == "hmc":
            self.most_steps = int(np.clip(steps, 1, self.most_steps))

    def thin(self, correlation_time: float) -> int:
        """A chain's own tuning may be too short to see one slow parameter among many."""
        correlation = (correlation_time - 1) / (correlation_time + 1)
        if self.method.proposal == "hmc" and correlation > self.correlation:
            needed = math.ceil(math.log(self.correlation) / math.log(correlation))
            self.first_steps = self.fewest_steps = min(needed, self.most_steps)
        return self.first_steps

    def with_test(self, test: Test, guarantee: str | None = None) -> "MetropolisRecipe":
        """Return the same proposal before another test."""
        new = copy(self)
        new.method = self.method._replace(test=test, guarantee=guarantee)
        return new

    def chain(self, theta: np.ndarray, rng: np.random.Generator) -> MetropolisChain:
        """Return a chain at θ."""
        setup, method, power = self.setup, self.method, self._power
        inflate = method.noisy and not setup.proxy.kind.expands
        residuals = Residuals(setup.proxy, setup.density(power), power, inflate)
        test = deepcopy(method.test)
        tests = setup.way.test(method.tuning_test or test), setup.way.test(test)
        proposal = self._new_proposal(residuals, rng)
        return MetropolisChain(residuals, proposal, tests, theta, rng, self.threads)

    def _new_proposal(self, residuals: Residuals, rng: np.random.Generator) -> Proposal:
        pilot, density = self.setup.pilot, residuals.density
        method, d = self.method, pilot.thetas.shape[1]
        if method.proposal == "hmc":
            effort = pilot.effort._replace(target=method.target or pilot.effort.target)
            window = self.setup.way.first_window(self.setup)
            return pilot._replace(effort=effort).proposal(density, window, self.held)
        # The sizes and acceptance rates that are best for a Gaussian (Roberts & Rosenthal 2001).
        is_walk = method.proposal == "random_walk"
        size, rate = (2.38 / d**0.5, 0.234 + 0.2 / d) if is_walk else (1.65 / d ** (1 / 6), 0.574)
        settings: tuple[Any, float, float | None] = pilot.metric, size, method.acceptance * rate
        if method.scale is not None:
            settings = DenseMetric.diagonal(np.ones(d)), method.scale, None
        if self.held is not None:
            settings = settings[0].holding(self.held), *settings[1:]
        if is_walk:
            return RandomWalk(density, *settings)
        gradient = StochasticGradient(self.setup, _LANGEVIN_BATCH, rng)

        def new_gradient() -> Callable[[np.ndarray], np.ndarray]:
            residuals.rows_read += gradient.size
            return partial(gradient.at, batch=gradient.reserve(1).start)

        return Langevin(density, *settings, new_gradient)

    def guarantee(self) -> str | None:
        """Return the guarantee of the test that runs, if that is not the method's own."""
        return self.setup.way.guarantee(self.setup) or self.method.guarantee

    def is_sound(self, acceptance: float) -> bool:
        """A sound proxy has over 70% of its Hamiltonian proposals accepted."""
        if self.method.proposal != "hmc" or self.setup.proxy.n_exact == self.setup.proxy.n_rows:
            return True
        return acceptance >= self.method.acceptance / 2 and not self.setup.proxy.damping

    def details(self) -> list[tuple[str, str]]:
        """Return the proposal's line of the plan."""
        if self.method.proposal != "hmc":
            return [("proposal", self.method.proposal.replace("_", " "))]
        pilot, is_whole = self.setup.pilot, self.setup.proxy.n_exact == self.setup.proxy.n_rows
        target = "posterior itself" if is_whole else "proxy posterior"
        parts = {
            f"{pilot.sampler.name} on the {target}": True,
            f"{pilot.effort.repeats} times over": pilot.effort.repeats > 1,
            f"with {pilot.effort.caution:g} of its step size to avoid divergences": pilot.effort.caution
            < 1,
            f"tempered by {self._power:.3f} to cover the tails": self._power < 0.9995,
            "and jumps between the modes of single effects": pilot.bimodal,
            "and joint moves of each scale and its effects": pilot.funnel,
        }
        return [("proposal", ", ".join(part for part, applies in parts.items() if applies))]
