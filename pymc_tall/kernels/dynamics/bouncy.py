"""The bouncy particle sampler with subsampling (Bouchard-Côté, Vollmer & Doucet 2018).

The whitened velocity is standard normal. One clock reflects it, and another draws it again.
"""

import numpy as np
from numba.typed import List

from pymc_tall._jit import add_scaled, dot, jit
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.dynamics.rate_bounds import Envelope
from pymc_tall.kernels.dynamics.thinning import Path, Stop, next_event


@jit
def bouncy(
    density: Density,
    envelope: Envelope,
    buffer: List,
    axes: np.ndarray,
    path: Path,
    duration: float,
    rng: np.random.Generator,
    refresh_rate: float,
) -> tuple[Stop, float]:
    """Run for ``duration``; see ``next_event``. Row j of ``axes`` is whitened coordinate j in θ."""
    v, normal = path.velocity, np.empty(len(axes))
    while True:
        direction = np.zeros((1, len(axes)))
        for j in range(len(axes)):
            add_scaled(direction[0], v[j], axes[j])
        stretch = min(rng.standard_exponential() / refresh_rate, duration)
        stop, left = next_event(density, envelope, buffer, path, direction, stretch, rng)
        duration -= stretch - left
        if stop == Stop.EVENT:  # reflect in the same ĝ that accepted the event
            for j in range(len(axes)):
                normal[j] = dot(axes[j], path.gradient)
            add_scaled(v, -2 * dot(v, normal) / dot(normal, normal), normal)
        elif stop == Stop.TIME_UP and duration > 0:
            for j in range(len(axes)):
                v[j] = rng.standard_normal()
        else:
            return stop, duration
