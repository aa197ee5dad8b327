"""A pilot run of split HMC, which fits the basis again to its own draws."""

from collections import deque
from collections.abc import Callable

import numpy as np

from pymc_tall.fit.pilot import Pilot
from pymc_tall.kernels.density import coefficients_at
from pymc_tall.kernels.propose.adaptation import steps_needed
from pymc_tall.kernels.propose.basis import Basis
from pymc_tall.kernels.propose.metric import Metric, fit_metric
from pymc_tall.kernels.propose.proposal import Effort, State
from pymc_tall.kernels.propose.split_hmc import TARGET_ACCEPTANCE, SplitHamiltonian
from pymc_tall.kernels.threaded import Threaded

_ARRIVAL, _WINDOWS = 10, (25, 60)  # draws. With gradients, few are enough to fit a near-Gaussian
_FEWEST_MOVES = 8  # of a window that is used
_MEASURED, _WATCHED = 50, 200  # draws and effects, that give a rough autocorrelation
_STARTS = 8  # draws that are kept for the chains
_CORRELATION = 0.6  # between draws, for the slowest parameter: an ESS of 1,000 from 4 × 1,000
_FEW_REPEATS, _MOST_TURNS = 2, 8  # beyond the second, a longer trajectory is mostly rejected
_FIRST_STEP = 0.7  # two or three steps to a trajectory


class _Window:
    """Sums of whitened positions and gradients. The draws themselves would fill memory."""

    def __init__(self, basis: Basis) -> None:
        self._basis, self._sums = basis, np.zeros((2, 2, len(basis.centre)))
        self._shared: list[np.ndarray] = []
        self.moves = 0

    def add(self, x: np.ndarray, force: np.ndarray) -> None:
        for sums, values in zip(self._sums, (x, force)):
            sums[0] += values
            sums[1] += values * values
        self._shared.append(np.array([x[self._basis.shared], force[self._basis.shared]]))

    def fitted(self) -> Basis:
        """Return the basis with the scales of ``fit_metric``, around the draws' mean."""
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
    rng: np.random.Generator,
    report: Callable[[str], None],
) -> tuple[Basis, float, State]:
    """Return a better basis, a step size, and the last draw."""
    state, step_size, done = State(theta, *density(theta)), _FIRST_STEP, 0
    for number, length in enumerate((_ARRIVAL, *_WINDOWS)):
        proposal, window = SplitHamiltonian(density, basis, step_size), _Window(basis)
        for _ in range(length):
            report(f"tuning, draw {(done := done + 1)} of {_ARRIVAL + sum(_WINDOWS)}")
            old, state = state, proposal.propose(state, rng).state
            proposal.tune(state, True)
            window.add(*proposal.last[1:])  # type: ignore[index]
            window.moves += state is not old
        proposal.stop_tuning()
        step_size = proposal.step_size
        if number and window.moves >= _FEWEST_MOVES:
            basis = window.fitted()
    return basis, step_size, state


def measure(
    density: Threaded,
    basis: Basis,
    step_size: float,
    state: State,
    places: np.ndarray,
    draws: int,
    rng: np.random.Generator,
) -> Pilot:
    """Draw with the tuned basis, and lengthen the trajectories while the draws mix slowly."""
    d, turns = len(state.theta), 1.0
    watched = np.union1d(basis.shared, np.arange(0, d, 1 + d // _WATCHED))
    starts: deque[np.ndarray] = deque(maxlen=_STARTS)
    while True:
        proposal, some, phis, before = (
            SplitHamiltonian(density, basis, step_size, turns),
            [],
            [],
            density.evaluations,
        )
        for k in range(length := max(draws, _MEASURED)):
            state = proposal.propose(state, rng).state
            proposal.tune(state, True)
            some.append(state.theta[watched])
            phis.append(coefficients_at(density.density, state.theta)[places] if draws else places)
            starts.extend([state.theta] * (k % (length // _STARTS) == 0))
        proposal.stop_tuning()
        step_size, repeats = proposal.step_size, steps_needed(np.array(some), 1, _CORRELATION)
        if repeats <= _FEW_REPEATS or turns >= _MOST_TURNS:
            break
        turns *= 2  # a slow direction then goes twice as far, where two repeats would go √2 times
    effort = Effort(repeats=min(repeats, _FEW_REPEATS), target=TARGET_ACCEPTANCE, turns=turns)
    n_steps = (density.evaluations - before) / length
    return Pilot(np.array(starts), np.array(phis), basis, step_size, False, n_steps, effort)
