"""A pilot run of split HMC, which fits the basis again to its own draws."""

from collections import deque
from collections.abc import Callable
from itertools import count

import numpy as np

from pymc_tall.fit.pilot import Pilot
from pymc_tall.kernels.density import coefficients_at
from pymc_tall.kernels.propose.adaptation import autocorrelations
from pymc_tall.kernels.propose.basis import Basis
from pymc_tall.kernels.propose.metric import Metric, fit_metric
from pymc_tall.kernels.propose.proposal import Effort, State
from pymc_tall.kernels.propose.split_hmc import TARGET_ACCEPTANCE, SplitHamiltonian
from pymc_tall.kernels.threaded import Threaded

_ARRIVAL, _FIRST_WINDOW, _WINDOW = 10, 25, 60  # draws. With gradients, few fit a near-Gaussian
_FEWEST_MOVES = 8  # of a window that is used
_MOST_GRADIENTS = 6000  # in a window, which then ends early: progress must be seen
_WATCHED = 200  # effects, that give a rough autocorrelation
_STARTS = 8  # draws that are kept for the chains
_CORRELATION = 0.6  # between draws, for the slowest parameter: an ESS of 1,000 from 4 × 1,000
_MOST_TURNS = 8  # beyond it, a longer trajectory is mostly rejected
_FIRST_STEP = 0.7  # two or three steps to a trajectory


class _Window:
    """Sums of whitened positions and gradients. The draws themselves would fill memory."""

    def __init__(self, basis: Basis) -> None:
        self._basis, self._sums = basis, np.zeros((2, 2, len(basis.centre)))
        self._shared: list[np.ndarray] = []
        self.moves = self.gradients = 0

    def add(self, x: np.ndarray, force: np.ndarray) -> None:
        for sums, values in zip(self._sums, (x, force)):
            sums[0] += values
            sums[1] += values * values
        self._shared.append(np.array([x[self._basis.shared], force[self._basis.shared]]))

    def fitted(self) -> Basis:
        """Return the basis with the scales of ``fit_metric``, around the draws' mean."""
        if self.moves < _FEWEST_MOVES:
            return self._basis
        basis, (means, squares) = self._basis, self._sums.swapaxes(0, 1) / len(self._shared)
        variances = squares - means**2
        scale = np.nan_to_num((variances[0] / variances[1]) ** 0.25, nan=1, posinf=1).clip(0.1, 10)
        # The gradient's mean is 0, and adding it cancels most of the noise in the position's.
        centre = basis.centre + basis.colour(means[0] + scale**2 * means[1])
        if not len(basis.shared):
            return basis._replace(centre=centre, scale=basis.scale * scale)
        metric = fit_metric(*np.swapaxes(self._shared, 0, 1), Metric.diagonal(scale[basis.shared]))
        matrix = np.eye(len(basis.shared))
        matrix[np.ix_(metric.block, metric.block)] = metric.matrix
        dense = basis.dense * metric.scale @ matrix
        return basis._replace(centre=centre, scale=basis.scale * scale, dense=dense)


def tune(
    density: Threaded,
    basis: Basis,
    theta: np.ndarray,
    places: np.ndarray,
    draws: int,
    rng: np.random.Generator,
    report: Callable[[str], None],
) -> Pilot:
    """Fit the basis and the step size, and lengthen the trajectories while draws mix slowly.

    The pilot keeps at least ``draws`` of φ[places].
    """
    state, step_size, turns, done = State(theta, *density(theta)), _FIRST_STEP, 1.0, count(1)
    watched = np.union1d(basis.shared, np.arange(0, len(theta), 1 + len(theta) // _WATCHED))
    starts: deque[np.ndarray] = deque(maxlen=_STARTS)

    def run(length: int) -> tuple[_Window, np.ndarray, list[np.ndarray]]:
        nonlocal state, step_size
        proposal, window = SplitHamiltonian(density, basis, step_size, turns), _Window(basis)
        some, phis, before = [], [], density.evaluations
        while len(some) < length and (len(some) < draws or window.gradients < _MOST_GRADIENTS):
            report(f"tuning, draw {next(done)}")
            old, state = state, proposal.propose(state, rng).state
            proposal.tune(state, True)
            window.add(*proposal.last[1:])  # type: ignore[index]
            window.moves += state is not old
            window.gradients = density.evaluations - before
            starts.extend([state.theta] * (len(some) % (length // _STARTS) == 0))
            some.append(state.theta[watched])
            phis += [coefficients_at(density.density, state.theta)[places]] if draws else []
        proposal.stop_tuning()
        step_size = proposal.step_size
        return window, np.array(some), phis

    run(_ARRIVAL)
    basis = run(_FIRST_WINDOW)[0].fitted()
    for number in count():
        window, some, phis = run(_WINDOW)
        basis, slowest = window.fitted(), _slowest(some, np.isin(watched, basis.shared))
        if slowest < _CORRELATION or turns >= _MOST_TURNS or window.gradients >= _MOST_GRADIENTS:
            break
        # A second fit may be all that is needed. After that, a slow direction goes twice as far
        # in a trajectory twice as long, where two repeats would go √2 times.
        turns *= 2 if number else 1
    if draws > len(some):
        window, some, phis = run(draws)
    effort = Effort(repeats=1 + (slowest > _CORRELATION), target=TARGET_ACCEPTANCE, turns=turns)
    n_steps = window.gradients / len(some)
    return Pilot(np.array(starts), np.array(phis), basis, step_size, False, n_steps, effort)


def _slowest(draws: np.ndarray, is_shared: np.ndarray) -> float:
    """Return the highest autocorrelation, less what chance adds to the highest of many effects."""
    n, correlations = len(draws), autocorrelations(draws - draws.mean(axis=0))
    correlations[(draws == draws[0]).all(axis=0)] = 1
    correlations += (1 + 4 * correlations) / n  # the bias of a short series
    chance = np.sqrt(2 * np.log(len(is_shared)) * (1 - _CORRELATION**2) / n)
    return float((correlations - chance * np.where(is_shared, 1 / 4, 1)).max())
