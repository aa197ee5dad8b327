"""The Zig-Zag process with subsampling (Bierkens, Fearnhead & Roberts 2019).

Each whitened coordinate moves at a speed of ±1, and has a clock that reverses it.
"""

import numpy as np
from numba.typed import List

from pymc_tall._jit import add_scaled, jit
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.dynamics.rate_bounds import Envelope
from pymc_tall.kernels.dynamics.thinning import CLOCK, Path, Stop, next_event


@jit
def zigzag(
    density: Density,
    envelope: Envelope,
    buffer: List,
    axes: np.ndarray,
    path: Path,
    duration: float,
    rng: np.random.Generator,
) -> tuple[Stop, float]:
    """Run for ``duration``; see ``next_event``. Row j of ``axes`` is whitened coordinate j in θ."""
    while True:
        directions = np.zeros(axes.shape)
        for j in range(len(axes)):
            add_scaled(directions[j], path.velocity[j], axes[j])
        stop, duration = next_event(density, envelope, buffer, path, directions, duration, rng)
        if stop != Stop.EVENT:
            return stop, duration
        path.velocity[path.counts[CLOCK]] *= -1
