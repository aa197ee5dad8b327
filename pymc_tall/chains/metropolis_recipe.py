"""Settings for Metropolis chains: a method's test, behind one kind of proposal or the other."""

import math
from collections.abc import Callable
from copy import copy, deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pymc_tall.chains.gradient import StochasticGradient
from pymc_tall.chains.metropolis import MetropolisChain
from pymc_tall.chains.recipe import Recipe
from pymc_tall.fit.result import Setup
from pymc_tall.kernels.accept.decision import Test
from pymc_tall.kernels.propose.langevin import Langevin
from pymc_tall.kernels.propose.metric import DenseMetric
from pymc_tall.kernels.propose.proposal import Proposal
from pymc_tall.kernels.propose.random_walk import RandomWalk
from pymc_tall.proxy.residuals import Residuals

_MOST_STEPS = 10  # Hamiltonian ones in a draw. One that needs more is warned of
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

    def recipe(
        self, setup: Setup, rng: np.random.Generator, held: np.ndarray | None = None
    ) -> "MetropolisRecipe":
        """Return the settings of its chains."""
        return (HamiltonianRecipe if self.proposal == "hmc" else WalkRecipe)(setup, self, rng, held)


class MetropolisRecipe(Recipe):
    """Joins a method's test to a proposal, which a subclass supplies."""

    def __init__(
        self, setup: Setup, method: Method, rng: np.random.Generator, held: np.ndarray | None = None
    ) -> None:
        self.setup, self.method, self.tuned, self.held = setup, method, method.scale is None, held
        self._prepare(rng)

    def _prepare(self, rng: np.random.Generator) -> None:
        raise NotImplementedError

    def _new_proposal(self, residuals: Residuals, rng: np.random.Generator) -> Proposal:
        raise NotImplementedError

    def with_test(self, test: Test, guarantee: str | None = None) -> "MetropolisRecipe":
        """Return the same proposal before another test."""
        new = copy(self)
        new.method = self.method._replace(test=test, guarantee=guarantee)
        return new

    def chain(self, theta: np.ndarray, rng: np.random.Generator) -> MetropolisChain:
        setup, method, power = self.setup, self.method, self.setup.power
        inflate = method.noisy and not setup.proxy.kind.expands
        residuals = Residuals(setup.proxy, setup.density(power), power, inflate)
        test = deepcopy(method.test)
        tests = setup.way.test(method.tuning_test or test), setup.way.test(test)
        proposal = self._new_proposal(residuals, rng)
        return MetropolisChain(residuals, proposal, tests, theta, rng, self.threads)

    def guarantee(self) -> str | None:
        return self.setup.way.guarantee(self.setup) or self.method.guarantee


class HamiltonianRecipe(MetropolisRecipe):
    """Proposes by the sampler that set-up has tuned."""

    most_steps = 1  # until a trial run has shown that more can be afforded

    def _prepare(self, rng: np.random.Generator) -> None:
        if self.held is None:
            self.tuning_draws = self.setup.way.tuning_draws(self.setup)

    def afford(self, steps: float) -> None:
        """Where steps are that dear, a low ESS is better than a run without end."""
        pilot = self.setup.pilot
        # Repeats and jumps of effects each make a step several times dearer.
        price = (1 + pilot.effort.repeats) / 2 * (3 if pilot.bimodal else 1)
        self.most_steps = max(min(int(steps), round(_MOST_STEPS / price)), 1)

    def thin(self, correlation_time: float) -> int:
        """A chain's own tuning may be too short to see one slow parameter among many."""
        if (correlation := (correlation_time - 1) / (correlation_time + 1)) > self.correlation:
            needed = math.ceil(math.log(self.correlation) / math.log(correlation))
            self.first_steps = self.fewest_steps = min(needed, self.most_steps)
        return self.first_steps

    def _new_proposal(self, residuals: Residuals, rng: np.random.Generator) -> Proposal:
        pilot, window = self.setup.pilot, self.setup.way.first_window(self.setup)
        effort = pilot.effort._replace(target=self.method.target or pilot.effort.target)
        return pilot._replace(effort=effort).proposal(residuals.density, window, self.held)

    def is_sound(self, acceptance: float) -> bool:
        """A sound proxy has over 70% of its proposals accepted."""
        proxy = self.setup.proxy
        return proxy.is_whole or (acceptance >= self.method.acceptance / 2 and not proxy.damping)

    def details(self) -> list[tuple[str, str]]:
        pilot, (repeats, _, caution, *_) = self.setup.pilot, self.setup.pilot.effort
        target = "posterior itself" if self.setup.proxy.is_whole else "proxy posterior"
        power = self.setup.power
        parts = {
            f"{pilot.sampler.name} on the {target}": True,
            f"{repeats} times over": repeats > 1,
            f"with {caution:g} of its step size to avoid divergences": caution < 1,
            f"tempered by {power:.3f} to cover the tails": round(power, 3) < 1,
            "and jumps between the modes of single effects": pilot.bimodal,
        }
        return [("proposal", ", ".join(part for part, applies in parts.items() if applies))]


class WalkRecipe(MetropolisRecipe):
    """Proposes a Gaussian step, with or without a Langevin drift."""

    def _prepare(self, rng: np.random.Generator) -> None:
        """A walk needs about 2d steps to forget its start."""
        self.first_steps = min(2 * self.setup.pilot.thetas.shape[1] + 1, self.most_steps)

    def _new_proposal(self, residuals: Residuals, rng: np.random.Generator) -> Proposal:
        pilot, method, d = self.setup.pilot, self.method, self.setup.pilot.thetas.shape[1]
        # The sizes and acceptance rates that are best for a Gaussian (Roberts & Rosenthal 2001).
        is_walk = method.proposal == "random_walk"
        size, rate = (2.38 / d**0.5, 0.234 + 0.2 / d) if is_walk else (1.65 / d ** (1 / 6), 0.574)
        settings: tuple[Any, float, float | None] = pilot.metric, size, method.acceptance * rate
        if method.scale is not None:
            settings = DenseMetric.diagonal(np.ones(d)), method.scale, None
        if self.held is not None:
            settings = settings[0].holding(self.held), *settings[1:]
        if is_walk:
            return RandomWalk(residuals.density, *settings)
        gradient = StochasticGradient(self.setup, _LANGEVIN_BATCH, rng)

        def new_gradient() -> Callable[[np.ndarray], np.ndarray]:
            residuals.rows_read += gradient.size
            return partial(gradient.at, batch=gradient.reserve(1).start)

        return Langevin(residuals.density, *settings, new_gradient)

    def details(self) -> list[tuple[str, str]]:
        return [("proposal", self.method.proposal.replace("_", " "))]
