"""Find jumps in the log-density, which gradients do not see."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import stats

from pymc_tall.kernels.density import Density
from pymc_tall.kernels.propose.proposal import State

Comparisons = Callable[[np.ndarray], list[np.ndarray]]

_SMALLEST_JUMP = 1e-2  # in the log-density: it would change a probability by 1%
_AT_A_WALL = 0.03  # of mirrored draws. For an exponential, the share is e^-2
_REACH = 8  # posterior sds: a Gaussian passes it once in 1e15 draws
_LINES = 32  # of each kind, along which comparisons are tried
_CROSSINGS = 4  # of one comparison, that are looked at: its entries all follow one formula
_HALVINGS = 30  # which leave 1e-8 sds between the two sides


def has_jump(density: Density, thetas: np.ndarray) -> bool:
    """Say whether the density jumps between any two consecutive ``thetas``."""
    for start, end in zip(thetas, thetas[1:]):
        for _ in range(8):  # close in on the piece that the gradient explains least
            states = [State.at(density, theta) for theta in np.linspace(start, end, 9)]
            worst = max(zip(states, states[1:]), key=lambda ends: _unexplained(*ends))
            start, end = worst[0].theta, worst[1].theta
        if _unexplained(*worst) > _SMALLEST_JUMP:
            return True
    return False


def _unexplained(a: State, b: State) -> float:
    return abs(b.logp - a.logp - (a.gradient + b.gradient) @ (b.theta - a.theta) / 2)


def has_jump_in_reach(density: Density, comparisons: Comparisons, draws: np.ndarray) -> bool:
    """Say whether the density jumps where a comparison flips, near the draws or far in their tails."""
    centre = draws.mean(axis=0)
    at_centre = comparisons(centre)
    left = [_CROSSINGS] * len(at_centre)
    for end in _ends(draws):
        for k, (here, there) in enumerate(zip(at_centre, comparisons(end))):
            if left[k] and not np.array_equal(here, there, equal_nan=True):
                left[k] -= 1
                near, far = centre, end
                for _ in range(_HALVINGS):
                    middle = (near + far) / 2
                    is_near = np.array_equal(comparisons(middle)[k], here, equal_nan=True)
                    near, far = (middle, far) if is_near else (near, middle)
                # Chains notice an edge of the support for themselves.
                if (
                    _SMALLEST_JUMP
                    < _unexplained(*(State.at(density, x) for x in (near, far)))
                    < np.inf
                ):
                    return True
    return False


def _ends(draws: np.ndarray) -> Iterator[np.ndarray]:
    """Yield points on both sides: with one parameter far out, and then with all of them."""
    centre, z, rng = draws.mean(axis=0), stats.zscore(draws), np.random.default_rng(0)
    chosen = rng.permutation(len(centre))[:_LINES]
    alone = z[:, chosen].T @ (draws - centre) / len(draws)  # the others go along with it
    together = rng.choice([-1, 1], (min(_LINES, 2 * len(centre)), len(centre))) * draws.std(axis=0)
    for reach in (_REACH / 4, _REACH):  # the nearer one finds a window that the farther has passed
        for step in (*alone, *together):
            yield from (centre + reach * step, centre - reach * step)


def has_wall(density: Density, draws: np.ndarray) -> bool:
    """Say whether an edge of the support cuts through the draws' bulk: their mirror images cross it."""
    mirrored = 2 * draws.mean(axis=0) - draws[:: 1 + len(draws) // 100]
    return bool(np.mean([State.at(density, x).logp == -np.inf for x in mirrored]) > _AT_A_WALL)
