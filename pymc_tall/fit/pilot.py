"""A short Hamiltonian run on a proxy posterior. It finds the anchor, the region and the metric."""

from typing import Any, NamedTuple

import numpy as np

from pymc_tall.fit.jumps import has_jump, has_wall
from pymc_tall.kernels.density import Density, coefficients_at
from pymc_tall.kernels.optimise import scales_at
from pymc_tall.kernels.propose.adaptation import MANY_PARAMETERS, autocorrelations, steps_needed
from pymc_tall.kernels.propose.discrete import Discrete, Jumps
from pymc_tall.kernels.propose.metric import LARGEST_BLOCK, DenseMetric, Metric
from pymc_tall.kernels.propose.moves import CarriedEffects, Funnel, LeapingEffects, Leaps
from pymc_tall.kernels.propose.nuts import MAX_DEPTH
from pymc_tall.kernels.propose.proposal import ACROSS_JUMPS, Effort, Hamiltonian, NoUTurn, State

# A pilot only has to be roughly right, so its gradients are rationed. A draw may read this many rows
# on average, which takes milliseconds.
_ROWS_A_DRAW = 300_000
_WINDOW = 80  # draws, which fit a metric's scales to within a tenth
_FIRST_WINDOW = 10  # a guess needs mending soon
_SHORT = 20  # gradients a draw. With a perfect metric, hundreds of parameters need 15
SLOW = 0.6  # the correlation between draws at which 4 × 1,000 of them have an ESS of 1,000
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


def extended(density: Density, last: Pilot, draws: int, rng: np.random.Generator) -> Pilot:
    """Add to the draws of ``last`` until there are so many."""
    if (lacking := draws - len(last.thetas)) <= 0:
        return last
    new = rerun(density, last, lacking, rng)
    thetas, phis = np.vstack([last.thetas, new.thetas]), np.vstack([last.phis, new.phis])
    divergences = last.divergences + new.divergences
    return new._replace(thetas=thetas, phis=phis, traces=thetas, divergences=divergences)


def correlations(pilot: Pilot) -> np.ndarray:
    """Return each watched parameter's correlation with its next draw."""
    draws = pilot.traces
    found = np.where(np.ptp(draws, axis=0) > 0, autocorrelations(draws - draws.mean(axis=0)), 1)
    return found + (1 + 4 * found) / len(draws)  # the bias of a short series


def run_nuts(
    density: Density,
    last: Pilot,
    draws: int,
    rng: np.random.Generator,
    is_rough: bool = False,
    retries: int = 4,
) -> Pilot:
    """Tune, then draw; and again, a few times, while the draws are still on their way."""
    d = last.thetas.shape[1]
    if not last.effort.jumps:
        last = last._replace(effort=last.effort._replace(max_depth=MAX_DEPTH))
    pilot = _tuned(density, last, rng, is_rough)
    if d > MANY_PARAMETERS and not (is_rough or pilot.effort.jumps or pilot.discrete):
        pilot = _shortened(density, pilot, rng)
    pilot = extended(density, pilot, draws, rng)
    if not last.effort.jumps and _meets_jumps(density, pilot):
        restart = pilot._replace(thetas=pilot.thetas[-1:], effort=ACROSS_JUMPS)
        return run_nuts(density, restart, draws, rng, is_rough)
    start, end = (State.at(density, theta).logp for theta in pilot.thetas[[0, -1]])
    if retries and end - start > 10 + 5 * d**0.5:  # at rest, it varies by √(d/2)
        return run_nuts(density, pilot, draws, rng, is_rough, retries - 1)
    return pilot


def _tuned(density: Density, last: Pilot, rng: np.random.Generator, is_rough: bool) -> Pilot:
    """Fit the metric and the step size, and make a few draws with them."""
    d, is_new, longest = last.thetas.shape[1], len(last.thetas) == 1, _WINDOW
    while longest < 2 * d <= 2 * LARGEST_BLOCK:  # a dense metric needs more draws than parameters
        longest *= 2

    def windows(start: Pilot, first: int, final: int) -> Pilot:
        """They double from the ``first`` length to the ``final`` one."""
        tune = 2 * final - first + _WINDOW // 2  # the last few are for the step size alone
        tuned = run(start.proposal(density, first), start, tune, rng, tuning=True)
        return rerun(density, tuned, _WINDOW, rng)

    if longest <= 2 * _WINDOW:
        return windows(last, _FIRST_WINDOW if is_new else longest, longest)
    # Long windows take long, so first see whether a rough metric, or the last one, will do.
    pilot = windows(last, _FIRST_WINDOW, _WINDOW) if is_new else windows(last, 0, 0)
    if is_rough or (pilot.n_steps < _SHORT and (correlations(pilot) < SLOW).all()):
        return pilot
    return windows(pilot, 2 * _WINDOW if is_new else longest, longest)


def _shortened(density: Density, pilot: Pilot, rng: np.random.Generator) -> Pilot:
    """Halve the trajectories, if the draws then mix as well for their gradients.

    On a Gaussian, NUTS ends nearly opposite its start, at the same distance from the mean. That says
    little of the spread, whereas a trajectory of half the length forgets its start.
    """
    effort = pilot.effort._replace(max_depth=max(round(np.log2(pilot.n_steps + 1)) - 1, 2))
    other = rerun(density, pilot._replace(effort=effort), _WINDOW, rng)
    if repeats_needed(other) * other.n_steps <= repeats_needed(pilot) * pilot.n_steps:
        return other
    return pilot._replace(evaluations=other.evaluations)


def repeats_needed(pilot: Pilot) -> int:
    """Return the transitions after which a draw has forgotten the last."""
    return steps_needed(pilot.traces, 1, 0.25)  # a lower correlation would not show in the ESS


def _meets_jumps(density: Density, pilot: Pilot) -> bool:
    """Say whether a jump or an edge of the support is why trajectories are long or diverge."""
    some = pilot.thetas[:: len(pilot.thetas) // 4].copy()
    if pilot.discrete:  # NUTS never crosses their jumps
        some[:, pilot.discrete.places] = some[0, pilot.discrete.places]
    elif pilot.divergences and has_wall(density, pilot.thetas):
        return True
    is_long = pilot.n_steps >= NoUTurn.fewest_gradients
    return is_long and density.n_exact > 0 and has_jump(density, some)
