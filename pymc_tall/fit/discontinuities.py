"""Find where the log-density jumps or ends, which gradients do not see."""

import numpy as np

from pymc_tall.fit.cost import unusual_change
from pymc_tall.fit.probing import FEW_PROBES
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.propose.proposal import State

SMALLEST_JUMP = 1e-2  # in the log-density: it would change a probability by 1%
_AT_A_WALL = 0.03  # of mirrored draws. For an exponential, the share is e^-2
_PIECES = 8  # of a line, so many times over: a smooth density is straight on what is left


def has_discontinuity(density: Density, thetas: np.ndarray) -> bool:
    """Say whether the density jumps between any two consecutive ``thetas``."""
    for start, end in zip(thetas, thetas[1:]):
        for _ in range(_PIECES):  # close in on the piece that the gradient explains least
            states = [State.at(density, theta) for theta in np.linspace(start, end, _PIECES + 1)]
            worst = max(zip(states, states[1:]), key=lambda ends: unexplained(*ends))
            start, end = worst[0].theta, worst[1].theta
        if unexplained(*worst) > SMALLEST_JUMP:
            return True
    return False


def unexplained(a: State, b: State) -> float:
    """Return the change in the log-density between two near points that their slopes leave out."""
    return abs(b.logp - a.logp - (a.gradient + b.gradient) @ (b.theta - a.theta) / 2)


def has_wall(density: Density, draws: np.ndarray) -> bool:
    """Say whether an edge of the support cuts through the draws' bulk.

    Beside a thin ridge, the density may also underflow. But by then it has long been negligible.
    """
    if len(beyond := _beyond_edges(density, draws)) <= _AT_A_WALL * len(draws):
        return False
    lowest = State.at(density, draws[-1]).logp - unusual_change(draws.shape[1])
    insides = (_bisected(density, draws[-1], x)[0] for x in beyond[:FEW_PROBES])
    return any(State.at(density, theta).logp > lowest for theta in insides)


def across_an_edge(density: Density, draws: np.ndarray) -> np.ndarray | None:
    """Return two close points on either side of an edge of the support, if one is near the draws."""
    beyond = _beyond_edges(density, draws)
    return _bisected(density, draws[-1], beyond[0]) if beyond else None


def _bisected(density: Density, inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    line = np.array([inside, outside])
    for _ in range(2 * _PIECES):
        middle = line.mean(axis=0)
        line[int(not State.at(density, middle).is_usable)] = middle
    return line


def _beyond_edges(density: Density, draws: np.ndarray) -> list[np.ndarray]:
    """Return those of the draws' mirror images that no trajectory can reach."""
    return [x for x in 2 * draws.mean(axis=0) - draws if not State.at(density, x).is_usable]
