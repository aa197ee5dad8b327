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
        self.some: list[np.ndarray] = []  # the watched parameters
        self.phis: list[np.ndarray] = []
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
        draws, forces = np.swapaxes(self._shared, 0, 1)
        metric = fit_metric(draws, forces, Metric.diagonal(scale[basis.shared]))
        matrix = np.eye(len(basis.shared))
        matrix[np.ix_(metric.block, metric.block)] = metric.matrix
        dense = basis.dense * metric.scale @ matrix
        return basis._replace(centre=centre, scale=basis.scale * scale, dense=dense)


class Tuner:
    """A chain that fits its basis and its step size, a window of draws at a time."""

    def __init__(
        self,
        density: Threaded,
        basis: Basis,
        theta: np.ndarray,
        rng: np.random.Generator,
        report: Callable[[str], None],
    ) -> None:
        self._density, self._rng, self._report = density, rng, report
        self.basis, self.state = basis, State(theta, *density(theta))
        self._step_size, self._turns, self._done = _FIRST_STEP, 1.0, count(1)
        self._watched = np.union1d(
            basis.shared, np.arange(0, len(theta), 1 + len(theta) // _WATCHED)
        )
        self._starts: deque[np.ndarray] = deque(maxlen=_STARTS)

    def _run(self, length: int, places: np.ndarray | None = None) -> _Window:
        """With ``places``, keep those coefficients of every draw, whatever they cost."""
        density, window = self._density, _Window(self.basis)
        proposal = SplitHamiltonian(density, self.basis, self._step_size, self._turns)
        for k in range(length):
            self._report(f"tuning, draw {next(self._done)}")
            old, (self.state, _, evaluations, _) = (
                self.state,
                proposal.propose(self.state, self._rng),
            )
            proposal.tune(self.state, True)
            window.add(*proposal.last[1:])  # type: ignore[index]
            window.moves += self.state is not old
            window.gradients += evaluations
            window.some.append(self.state.theta[self._watched])
            self._starts.extend([self.state.theta] * (k % (length // _STARTS) == 0))
            if places is not None:
                window.phis.append(coefficients_at(density.density, self.state.theta)[places])
            elif window.gradients >= _MOST_GRADIENTS:
                break
        proposal.stop_tuning()
        self._step_size = proposal.step_size
        return window

    def arrive(self) -> None:
        """Get to the posterior's mass, and make a first fit there."""
        self._run(_ARRIVAL)
        self.basis = self._run(_FIRST_WINDOW).fitted()

    def finish(self, places: np.ndarray, draws: int) -> Pilot:
        """Lengthen the trajectories while draws mix slowly. Then keep ``draws`` of φ[places]."""
        for number in count():
            window = self._run(_WINDOW)
            slowest = _slowest(np.array(window.some), np.isin(self._watched, self.basis.shared))
            self.basis, is_dear = window.fitted(), window.gradients >= _MOST_GRADIENTS
            if slowest < _CORRELATION or self._turns >= _MOST_TURNS or is_dear:
                break
            # A second fit may be all that is needed. After that, a slow direction goes twice as far
            # in a trajectory twice as long, where two repeats would go √2 times.
            self._turns *= 2 if number else 1
        window = self._run(draws, places) if draws else window
        effort = Effort(1 + (slowest > _CORRELATION), target=TARGET_ACCEPTANCE, turns=self._turns)
        starts, phis, n_steps = np.array(self._starts), np.array(window.phis), window.gradients
        return Pilot(
            starts, phis, self.basis, self._step_size, False, n_steps / len(window.some), effort
        )


def _slowest(draws: np.ndarray, is_shared: np.ndarray) -> float:
    """Return the highest autocorrelation, less what chance adds to the highest of many effects."""
    n, correlations = len(draws), autocorrelations(draws - draws.mean(axis=0))
    correlations[(draws == draws[0]).all(axis=0)] = 1
    correlations += (1 + 4 * correlations) / n  # the bias of a short series
    chance = np.sqrt(2 * np.log(len(is_shared)) * (1 - _CORRELATION**2) / n)
    return float((correlations - chance * np.where(is_shared, 1 / 4, 1)).max())
