"""Move single effects across a valley, which Hamiltonian trajectories do not cross."""

from typing import NamedTuple

import numpy as np

from pymc_tall.kernels.density import Density
from pymc_tall.kernels.propose.proposal import Moves, State


class Bimodal(NamedTuple):
    """Effects that may each have several modes, as under a mixture prior."""

    places: np.ndarray  # (variables' entries,) in θ
    steps: np.ndarray  # (entries, steps): differences between plausible values of each
    moves: int  # in a sweep


class EffectJumps(Moves):
    """Move one effect at a time, by plus or minus one of its fixed steps. That is symmetric."""

    def __init__(self, density: Density, bimodal: Bimodal) -> None:
        super().__init__(density)
        self._bimodal = bimodal

    def sweep(self, state: State, rng: np.random.Generator) -> State:
        places, steps, count = self._bimodal
        entries, columns = rng.integers(steps.shape, size=(count, 2)).T
        for place, step in zip(
            places[entries], steps[entries, columns] * rng.choice([-1, 1], count)
        ):
            theta = state.theta.copy()
            theta[place] += step
            state = self._decide(state, theta, 0.0, rng)
        return state
