"""A short Hamiltonian run on a proxy posterior. It finds the anchor, the region and the metric."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from pymc_tall.fit.cost import ROUNDS, WIDE_NUTS_GRADIENTS, unusual_change
from pymc_tall.fit.discontinuities import has_discontinuity, has_wall
from pymc_tall.fit.probing import FEW_PROBES, NOWHERE, ROUNDING, spaced
from pymc_tall.kernels.density import Density, coefficients_at, in_model
from pymc_tall.kernels.optimise import SHORTENINGS, scales_at
from pymc_tall.kernels.propose.adaptation import MANY_PARAMETERS, steps_needed
from pymc_tall.kernels.propose.autoregressive import FittedNormal
from pymc_tall.kernels.propose.discrete import Discrete, Flips
from pymc_tall.kernels.propose.metric import LARGEST_BLOCK, DenseMetric, Metric
from pymc_tall.kernels.propose.moves import Bimodal, EffectJumps
from pymc_tall.kernels.propose.nuts import MAX_DEPTH
from pymc_tall.kernels.propose.proposal import (
    ACROSS_DISCONTINUITIES,
    Effort,
    Hamiltonian,
    NoUTurn,
    State,
)
from pymc_tall.model.base import Parameters

# A pilot only has to be roughly right, so its gradients are rationed. A draw may read this many rows
# on average, which takes milliseconds, in up to so many gradients.
_ROWS_A_DRAW, _MOST_GRADIENTS = 300_000, 127
SHORT_RUN = 100  # draws, which place a mean to within a third of an sd even if they mix slowly
WINDOW = 80  # draws, which fit a metric's scales to within a tenth
FIRST_WINDOW = 10  # a guess needs mending soon
SLOW = 0.6  # the correlation between draws at which 4 × 1,000 of them have an ESS of 1,000
_FORGOTTEN = 0.25  # a lower correlation would not show in the ESS
KEPT = 2**21  # entries of θ, or 16 MB, where a run need not keep all its draws


LogShare = Callable[[np.ndarray], float]  # of the density at the model's θ, that is one mode's
_LOG_SHARE: ContextVar[LogShare | None] = ContextVar("log_share", default=None)


@contextmanager
def kept_to(log_share: LogShare | None) -> Iterator[None]:
    """Have pilots sample one mode's share of the density. Or one may settle in another mode."""
    token = _LOG_SHARE.set(log_share)
    try:
        yield
    finally:
        _LOG_SHARE.reset(token)


class Pilot(NamedTuple):
    """Draws from a proxy posterior, and the settings that gave them."""

    thetas: np.ndarray
    phis: np.ndarray
    metric: Metric
    step_size: float
    sampler: type[Hamiltonian] = NoUTurn
    effort: Effort = Effort()
    discrete: Discrete | None = None
    bimodal: Bimodal | None = None
    normal: FittedNormal | None = None  # for a sampler that needs one
    watched: np.ndarray | slice = slice(None)  # the parameters whose every draw is kept
    # What the last run saw.
    traces: np.ndarray = np.empty((0, 0))  # of the watched parameters
    divergences: int = 0
    n_steps: float = 0.0  # gradients a draw
    evaluations: float = 0.0  # of the density, for each draw: those, and those of other moves

    @property
    def centre(self) -> np.ndarray:
        """The mean of θ."""
        return self.metric.centre_of(self.thetas)

    @property
    def is_plain(self) -> bool:
        """Whether trajectories alone move all of θ, and forget their start."""
        has_moves = self.bimodal or self.discrete or self.effort.is_discontinuous
        return not has_moves and slowest(self.traces) < SLOW

    def dispersed(
        self, density: Density, is_real: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return a point of the posterior that is none of the draws."""
        drawn = rng.choice(self.thetas)
        noise = self.metric.colour(rng.standard_normal(len(drawn)))
        lowest = State.at(density, drawn).logp - unusual_change(len(drawn))
        # A turn by any angle towards fresh noise leaves a Gaussian as it is.
        for angle in SHORTENINGS:
            turn = (math.cos(angle) - 1) * (drawn - self.centre) + math.sin(angle) * noise
            if State.at(density, theta := drawn + turn * is_real).logp > lowest:
                return theta
        return drawn

    def proposal(
        self, density: Density, window: int = 0, held: np.ndarray | None = None
    ) -> Hamiltonian:
        """Return the proposal with these settings. It leaves the ``held`` entries of θ alone.

        With a ``window``, tuning fits the metric again.
        """
        own: dict = {"normal": self.normal} if self.normal else {}
        proposal = self.sampler(density, self.metric, self.step_size, self.effort, **own)
        if held is not None:  # draws would show their marginal spread, not their conditional one
            proposal.metric, window = proposal.metric.holding(held), 0
        else:
            held = np.zeros(self.thetas.shape[1], bool)
            proposal.moves += [EffectJumps(density, self.bimodal)] if self.bimodal else []
        if self.discrete:
            proposal.moves.append(flips := Flips(density, self.discrete, self.thetas[-1], held))
            proposal.metric_at, window = flips.metric, 0 if flips.carries_all else window
        if window and not self.bimodal:  # it would span the effects' modes, and fit none of them
            proposal.learn_metric(window)
        return proposal


def begin(
    density: Density, theta: np.ndarray, rng: np.random.Generator, discrete: Discrete | None = None
) -> Pilot:
    """Return rough settings at ``theta``, as a pilot of one draw."""
    held = discrete.places if discrete else NOWHERE
    metric = DenseMetric.diagonal(scales_at(density, theta, held, rng))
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
    affordable = _ROWS_A_DRAW / (density.n_direct + 1)
    ration = int(np.clip(affordable, proposal.fewest_gradients, _MOST_GRADIENTS))
    saved = WINDOW // 2 * ration  # some may be spent early, while the metric is still poor
    spacing = 1 if isinstance(last.watched, slice) else -(-draws // max(KEPT // d, FIRST_WINDOW))
    state, divergences, n_steps, evaluations = State.at(density, last.thetas[-1]), 0, 0, 0
    thetas, phis, traces, log_share = [], [], [], _LOG_SHARE.get()
    for k in reversed(range(draws)):
        saved += ration
        depth = min(effort.max_depth, (saved + 1).bit_length() - 1)
        proposal.effort = effort._replace(max_depth=depth)
        new, _, spent, stats = proposal.propose(state, rng)
        if log_share:
            shares = [log_share(in_model(density, x.theta)) for x in (state, new)]
            new = new if -rng.standard_exponential() < shares[1] - shares[0] else state
        state = new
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
        evaluations=evaluations / draws,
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


def watched_places(parameters: Parameters) -> np.ndarray:
    """Return the continuous entries of θ whose mixing stands for all: some of each variable's."""
    each = [np.r_[x][:: 1 + (x.stop - x.start) // SHORT_RUN] for x in parameters.slices]
    places = np.concatenate(each)
    return places[~parameters.is_discrete[places]]


def correlations(*chains: np.ndarray) -> np.ndarray:
    """Return each parameter's correlation with its next draw. It is near 1 if chains disagree."""
    centre, count = np.vstack(chains).mean(axis=0), sum(map(len, chains))
    # Half the mean squared step, over the variance, is 1 less the correlation.
    steps = np.vstack([np.diff(draws, axis=0) for draws in chains])
    variances = ((np.vstack(chains) - centre) ** 2).sum(axis=0) / (count - 1)
    return 1 - np.nan_to_num((steps**2).mean(axis=0) / 2 / variances)


def slowest(*chains: np.ndarray) -> float:
    """Return the highest correlation, less what chance adds to the highest of so many estimates."""
    found, count = correlations(*chains), sum(map(len, chains))
    highest = min(found.max(initial=0), 1 - ROUNDING)
    # The Fisher transform of each has a variance of about 1 / count.
    return math.tanh(np.arctanh(highest) - math.sqrt(math.log(1 + len(found)) / count))


def correlation_time(correlation: float, draws: int) -> float:
    """Return the steps that make an independent draw of an AR(1), as far as so many draws can tell."""
    correlation = min(max(correlation, 0.0), 1 - 1 / draws)
    return (1 + correlation) / (1 - correlation)


def run_nuts(
    density: Density, last: Pilot, draws: int, rng: np.random.Generator, is_rough: bool = False
) -> Pilot:
    """Tune, then draw; and again while the draws are still on their way."""
    pilot, d = last, last.thetas.shape[1]
    for _ in range(ROUNDS // 2):
        if not (is_discontinuous := pilot.effort.is_discontinuous):
            pilot = pilot._replace(effort=pilot.effort._replace(max_depth=MAX_DEPTH))
        pilot = _tuned(density, pilot, rng, is_rough)
        if d > MANY_PARAMETERS and not (is_rough or is_discontinuous or pilot.discrete):
            pilot = _shortened(density, pilot, rng)
        pilot = extended(density, pilot, draws, rng)
        if not is_discontinuous and _meets_discontinuity(density, pilot):
            restart = pilot._replace(thetas=pilot.thetas[-1:], effort=ACROSS_DISCONTINUITIES)
            return run_nuts(density, restart, draws, rng, is_rough)
        start, end = (State.at(density, theta).logp for theta in pilot.thetas[[0, -1]])
        if not end - start > unusual_change(d):
            break
    return pilot


def _tuned(density: Density, last: Pilot, rng: np.random.Generator, is_rough: bool) -> Pilot:
    """Fit the metric and the step size, and make a few draws with them."""
    d, is_new, longest = last.thetas.shape[1], len(last.thetas) == 1, WINDOW
    while longest < 2 * d <= 2 * LARGEST_BLOCK:  # a dense metric needs more draws than parameters
        longest *= 2

    def windows(start: Pilot, first: int, final: int) -> Pilot:
        """They double from the ``first`` length to the ``final`` one."""
        tune = 2 * final - first + WINDOW // 2  # the last few are for the step size alone
        tuned = run(start.proposal(density, first), start, tune, rng, tuning=True)
        return rerun(density, tuned, WINDOW, rng)

    if longest <= 2 * WINDOW:
        return windows(last, FIRST_WINDOW if is_new else longest, longest)
    # Long windows take long, so first see whether a rough metric, or the last one, will do.
    pilot = windows(last, FIRST_WINDOW, WINDOW) if is_new else windows(last, 0, 0)
    is_quick = pilot.n_steps < WIDE_NUTS_GRADIENTS
    if is_rough or (is_quick and correlations(pilot.traces).max() < SLOW):
        return pilot
    return windows(pilot, 2 * WINDOW if is_new else longest, longest)


def _shortened(density: Density, pilot: Pilot, rng: np.random.Generator) -> Pilot:
    """Halve the trajectories, if the draws then mix as well for their gradients.

    On a Gaussian, NUTS ends nearly opposite its start, at the same distance from the mean. That says
    little of the spread, whereas a trajectory of half the length forgets its start.
    """
    if slowest(pilot.traces) > SLOW:  # so short a run could not tell how much slower they get
        return pilot
    effort = pilot.effort._replace(max_depth=max(round(np.log2(pilot.n_steps + 1)) - 1, 2))
    other = rerun(density, pilot._replace(effort=effort), WINDOW, rng)
    return min(other, pilot, key=lambda x: repeats_needed(x) * x.n_steps)


def repeats_needed(pilot: Pilot) -> int:
    """Return the transitions after which a draw has forgotten the last."""
    return steps_needed(pilot.traces, 1, _FORGOTTEN)


def _meets_discontinuity(density: Density, pilot: Pilot) -> bool:
    """Say whether a jump or an edge of the support is why trajectories are long or diverge."""
    some = spaced(pilot.thetas, FEW_PROBES).copy()
    if pilot.discrete:  # NUTS never crosses their jumps
        some[:, pilot.discrete.places] = some[0, pilot.discrete.places]
    elif pilot.divergences and has_wall(density, spaced(pilot.thetas, SHORT_RUN)):
        return True
    is_long = pilot.n_steps >= NoUTurn.fewest_gradients
    return is_long and density.n_direct > 0 and has_discontinuity(density, some)
