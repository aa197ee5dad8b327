"""A short run of NUTS on the proxy posterior. It finds the anchor, the region and the metric."""

from typing import Any, NamedTuple

import numpy as np

from pymc_tall.fit.jumps import has_jump, has_wall
from pymc_tall.fit.mode import scales_at
from pymc_tall.kernels.density import Density, coefficients_at, exact_row_count
from pymc_tall.kernels.propose.discrete import Discrete, Jumps, JumpsAndHamiltonian
from pymc_tall.kernels.propose.metric import LARGEST_BLOCK, Metric
from pymc_tall.kernels.propose.proposal import ACROSS_JUMPS, Effort, Hamiltonian, Proposed, State

# A pilot only has to be roughly right, so its leapfrog steps are rationed. A draw may read this many
# rows on average, which takes milliseconds, within these limits on its steps.
_ROWS_A_DRAW, _FEWEST_STEPS, _MOST_STEPS = 300_000, 15, 127
_RETRIES = 4  # a pilot that still climbs after so many runs is on an improper proxy
_ADVANCE = 30  # draws whose steps may be spent early, while the metric is still poor


class Pilot(NamedTuple):
    """Draws from a proxy posterior, and the settings that gave them."""

    thetas: np.ndarray
    phis: np.ndarray
    metric: Any  # a ``Metric`` for NUTS, or a ``Basis`` for split HMC
    step_size: float
    diverged: bool = False
    n_steps: float = 0.0  # leapfrog steps a draw
    effort: Effort = Effort()
    evaluations: int = 0  # of the density, tuning included
    discrete: Discrete | None = None

    def hamiltonian(
        self, density: Density, window: int, effort: Effort, held: np.ndarray | None = None
    ) -> Hamiltonian:
        """Return the proposal with these settings. It leaves the ``held`` entries of θ alone."""
        metric, held = self.metric, np.zeros(self.thetas.shape[1], bool) if held is None else held
        if held.any():  # draws would show their marginal spread, not their conditional one
            metric, window = metric.holding(held), 0
        if self.discrete is None:
            return Hamiltonian(density, metric, self.step_size, window, effort)
        jumps = Jumps(density, self.discrete, self.thetas[-1], held)
        return JumpsAndHamiltonian(density, metric, self.step_size, window, effort, jumps)


def begin(
    density: Density, theta: np.ndarray, rng: np.random.Generator, discrete: Discrete | None = None
) -> Pilot:
    """Return rough settings at ``theta``, as a pilot of one draw."""
    metric = Metric.diagonal(scales_at(density, theta, discrete, rng))
    return Pilot(theta[None], coefficients_at(density, theta)[None], metric, 0.5, discrete=discrete)


class _Rationed:
    """Cuts NUTS's trajectories short whenever they have overspent."""

    def __init__(self, proposal: Hamiltonian) -> None:
        self._proposal, self._depth = proposal, proposal.effort.max_depth
        rows = exact_row_count(proposal.density) + 1
        self._ration = int(np.clip(_ROWS_A_DRAW / rows, _FEWEST_STEPS, _MOST_STEPS))
        self._saved, self.spent = _ADVANCE * self._ration, 0

    def propose(self, state: State, rng: np.random.Generator) -> Proposed:
        self._saved += self._ration
        depth = min(self._depth, (self._saved + 1).bit_length() - 1)
        self._proposal.effort = self._proposal.effort._replace(max_depth=depth)
        proposed = self._proposal.propose(state, rng)
        self._proposal.effort = self._proposal.effort._replace(max_depth=self._depth)
        self._saved -= proposed.stats["n_steps"]
        self.spent += proposed.evaluations
        return proposed


def run_pilot(
    density: Density, last: Pilot, draws: int, rng: np.random.Generator, retries: int = _RETRIES
) -> Pilot:
    """Go on from ``last``: tune, then draw; and again, while the draws are still on their way."""
    d = last.thetas.shape[1]
    longest = 80  # the last window; a dense metric needs more draws than there are parameters
    while longest < 2 * d <= 2 * LARGEST_BLOCK:
        longest *= 2
    first_window = 10 if len(last.thetas) == 1 else longest  # a guess needs mending soon
    tune = 2 * longest - first_window + 40  # the last few draws are for the step size alone
    proposal = last.hamiltonian(density, first_window, last.effort)
    state, rationed = State.at(density, last.thetas[-1]), _Rationed(proposal)
    for _ in range(tune):
        state = rationed.propose(state, rng).state
        proposal.tune(state, True)
    proposal.stop_tuning()
    pilot = draw(proposal, state, draws, rng)
    evaluations = last.evaluations + rationed.spent + pilot.evaluations
    pilot = pilot._replace(evaluations=evaluations, discrete=last.discrete)
    suspect = pilot.n_steps >= _FEWEST_STEPS and exact_row_count(density) and not last.effort.jumps
    some = pilot.thetas[:: draws // 4].copy()
    if last.discrete:  # NUTS never crosses their jumps
        some[:, last.discrete.places] = some[0, last.discrete.places]
    is_walled = pilot.diverged and not (last.effort.jumps or last.discrete)
    if (suspect and has_jump(density, some)) or (is_walled and has_wall(density, pilot.thetas)):
        restart = pilot._replace(thetas=pilot.thetas[-1:], effort=ACROSS_JUMPS)
        return run_pilot(density, restart, draws, rng)
    if retries and _is_climbing(density, pilot.thetas):
        return run_pilot(density, pilot, draws, rng, retries - 1)
    return pilot


def _is_climbing(density: Density, thetas: np.ndarray) -> bool:
    """Say whether the density has risen by far more than the √(d/2) by which it varies at rest."""
    first, last = (State.at(density, theta).logp for theta in thetas[[0, -1]])
    return last - first > 10 + 5 * np.sqrt(thetas.shape[1])


def draw(proposal: Hamiltonian, state: State, draws: int, rng: np.random.Generator) -> Pilot:
    """Draw with fixed settings."""
    thetas, diverged, n_steps = np.empty((draws, len(state.theta))), False, 0
    rationed = _Rationed(proposal)
    for k in range(draws):
        state, _, _, stats = rationed.propose(state, rng)
        thetas[k], diverged = state.theta, diverged or stats["diverging"]
        n_steps += stats["n_steps"]
    phis = np.array([coefficients_at(proposal.density, theta) for theta in thetas])
    return Pilot(
        thetas,
        phis,
        proposal.windows.metric,
        proposal.step_size,
        diverged,
        n_steps / draws,
        proposal.effort,
        rationed.spent,
    )
