"""A short Hamiltonian run on a proxy posterior. It finds the anchor, the region and the metric."""

from typing import Any, NamedTuple

import numpy as np

from pymc_tall.fit.jumps import has_jump, has_wall
from pymc_tall.kernels.density import Density, coefficients_at
from pymc_tall.kernels.optimise import scales_at
from pymc_tall.kernels.propose.discrete import Discrete, Jumps
from pymc_tall.kernels.propose.metric import LARGEST_BLOCK, DenseMetric, Metric
from pymc_tall.kernels.propose.moves import CarriedEffects, Funnel, LeapingEffects, Leaps
from pymc_tall.kernels.propose.proposal import ACROSS_JUMPS, Effort, Hamiltonian, NoUTurn, State

# A pilot only has to be roughly right, so its gradients are rationed. A draw may read this many rows
# on average, which takes milliseconds.
_ROWS_A_DRAW = 300_000
_KEPT = 2**21  # entries of θ, or 16 MB, where a run need not keep all its draws


class Pilot(NamedTuple):
    """Draws from a proxy posterior, and the settings that gave them."""

    thetas: np.ndarray
    phis: np.ndarray
    metric: Metric
    step_size: float
    sampler: type[Hamiltonian] = NoUTurn
    effort: Effort = Effort()
    discrete: Discrete | None = None
    leaps: Leaps | None = None
    funnel: Funnel | None = None
    watched: np.ndarray | slice = slice(None)  # the parameters whose every draw is kept
    # What the last run saw.
    traces: np.ndarray = np.empty((0, 0))  # of the watched parameters
    divergences: int = 0
    n_steps: float = 0.0  # gradients a draw
    evaluations: int = 0  # of the density, in all runs so far

    @property
    def centre(self) -> np.ndarray:
        """The mean of θ."""
        return self.metric.centre_of(self.thetas)

    def proposal(
        self, density: Density, window: int = 0, held: np.ndarray | None = None
    ) -> Hamiltonian:
        """Return the proposal with these settings. It leaves the ``held`` entries of θ alone.

        With a ``window``, tuning fits the metric again.
        """
        proposal = self.sampler(density, self.metric, self.step_size, self.effort)
        if held is not None:  # draws would show their marginal spread, not their conditional one
            proposal.metric, window = proposal.metric.holding(held), 0
        else:
            held = np.zeros(self.thetas.shape[1], bool)
            proposal.moves += [LeapingEffects(density, self.leaps)] if self.leaps else []
            proposal.moves += [CarriedEffects(density, self.funnel)] if self.funnel else []
        if self.discrete:
            proposal.moves.append(jumps := Jumps(density, self.discrete, self.thetas[-1], held))
            proposal.metric_at, window = jumps.metric, 0 if jumps.carries_all else window
        if window and not self.leaps:  # it would span the effects' modes, and fit none of them
            proposal.learn_metric(window)
        return proposal


def begin(
    density: Density, theta: np.ndarray, rng: np.random.Generator, discrete: Discrete | None = None
) -> Pilot:
    """Return rough settings at ``theta``, as a pilot of one draw."""
    metric = DenseMetric.diagonal(
        scales_at(density, theta, discrete.places if discrete else [], rng)
    )
    return Pilot(theta[None], coefficients_at(density, theta)[None], metric, 0.5, discrete=discrete)


def run(
    proposal: Hamiltonian,
    last: Pilot,
    draws: int,
    rng: np.random.Generator,
    tuning: bool = False,
    places: np.ndarray | slice = slice(None),
) -> Pilot:
    """Go on from the last draw of ``last``, and keep φ[places] of each new one."""
    density, effort, d = proposal.density, proposal.effort, last.thetas.shape[1]
    ration = int(np.clip(_ROWS_A_DRAW / (density.n_exact + 1), proposal.fewest_gradients, 127))
    saved = 30 * ration  # some may be spent early, while the metric is still poor
    spacing = 1 if isinstance(last.watched, slice) else -(-draws // max(_KEPT // d, 8))
    state, divergences, n_steps, evaluations = State.at(density, last.thetas[-1]), 0, 0, 0
    thetas, phis, traces = [], [], []
    for k in reversed(range(draws)):
        saved += ration
        proposal.effort = effort._replace(
            max_depth=min(effort.max_depth, (saved + 1).bit_length() - 1)
        )
        state, _, spent, stats = proposal.propose(state, rng)
        saved, n_steps = max(saved - stats["n_steps"], 0), n_steps + stats["n_steps"]
        divergences, evaluations = divergences + stats["diverging"], evaluations + spent
        if tuning:
            proposal.tune(state, True)
        elif isinstance(places, slice) or len(places):
            phis.append(coefficients_at(density, state.theta)[places])
        thetas += [state.theta] * (k % spacing == 0)
        traces.append(state.theta[last.watched])
    if tuning:
        proposal.stop_tuning()
    return last._replace(
        thetas=(kept := np.array(thetas)),
        phis=np.array(phis),
        metric=proposal.metric,
        step_size=proposal.step_size / effort.caution,
        traces=kept if isinstance(last.watched, slice) else np.array(traces),
        divergences=divergences,
        n_steps=n_steps / draws,
        evaluations=last.evaluations + evaluations,
    )


def rerun(
    density: Density, last: Pilot, draws: int, rng: np.random.Generator, **options: Any
) -> Pilot:
    """Draw with the settings of ``last``, as they are once tuning has stopped."""
    proposal = last.proposal(density)
    proposal.stop_tuning()
    return run(proposal, last, draws, rng, **options)


def run_nuts(
    density: Density, last: Pilot, draws: int, rng: np.random.Generator, retries: int = 4
) -> Pilot:
    """Tune, then draw; and again, a few times, while the draws are still on their way."""
    d = last.thetas.shape[1]
    longest = 80  # the last window; a dense metric needs more draws than there are parameters
    while longest < 2 * d <= 2 * LARGEST_BLOCK:
        longest *= 2
    first_window = 10 if len(last.thetas) == 1 else longest  # a guess needs mending soon
    tune = 2 * longest - first_window + 40  # the last few draws are for the step size alone
    pilot = run(last.proposal(density, first_window), last, tune, rng, tuning=True)
    pilot = rerun(density, pilot, draws, rng)
    if not last.effort.jumps and _meets_jumps(density, pilot):
        restart = pilot._replace(thetas=pilot.thetas[-1:], effort=ACROSS_JUMPS)
        return run_nuts(density, restart, draws, rng)
    first, end = (State.at(density, theta).logp for theta in pilot.thetas[[0, -1]])
    if retries and end - first > 10 + 5 * d**0.5:  # at rest, it varies by √(d/2)
        return run_nuts(density, pilot, draws, rng, retries - 1)
    return pilot


def _meets_jumps(density: Density, pilot: Pilot) -> bool:
    """Say whether a jump or an edge of the support is why trajectories are long or diverge."""
    some = pilot.thetas[:: len(pilot.thetas) // 4].copy()
    if pilot.discrete:  # NUTS never crosses their jumps
        some[:, pilot.discrete.places] = some[0, pilot.discrete.places]
    elif pilot.divergences and has_wall(density, pilot.thetas):
        return True
    is_long = pilot.n_steps >= NoUTurn.fewest_gradients
    return is_long and density.n_exact > 0 and has_jump(density, some)
