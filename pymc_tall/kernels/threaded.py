"""A density whose direct rows are shared out among threads."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np

from pymc_tall._jit import jit
from pymc_tall._meter import STEP, spend
from pymc_tall.kernels.density import (
    Density,
    add_base,
    add_direct_part,
    coefficients_at,
    proxy_shape,
    write_proxy,
)

# A part must be worth the 50 µs of waking a thread, and the adding up of its own gradient.
_FEWEST_ROWS, _ROWS_A_COEFFICIENT = 30_000, 2
_MOST_PARTS = 8  # beyond this, memory bandwidth is the limit


class Threaded:
    """The parts are fixed, so sums do not depend on the threads."""

    def __init__(self, density: Density) -> None:
        self.density, self.evaluations, self._threads = density, 0, 1
        size, self._has_proxy = proxy_shape(density)
        room = density.n_direct // max(_FEWEST_ROWS, _ROWS_A_COEFFICIENT * size)
        parts = min(1 << max(room.bit_length() - 1, 0), _MOST_PARTS)  # cores come in twos
        self._gradients = np.empty((parts, size))
        self._pool: ThreadPoolExecutor | None = None

    @contextmanager
    def threads(self, count: int) -> Iterator["Threaded"]:
        """Use up to ``count`` threads, within the block."""
        self._threads = min(count, len(self._gradients))
        with ThreadPoolExecutor(self._threads - 1) if self._threads > 1 else nullcontext() as pool:
            self._pool = pool
            try:
                yield self
            finally:
                self._pool = None

    def __call__(self, theta: np.ndarray, with_value: bool = True) -> tuple[float, np.ndarray]:
        """Return the log density, never NaN, and its gradient. Without its value, it is quicker."""
        self.evaluations += 1
        density, parts, gradient = self.density, self._gradients, np.zeros(len(theta))
        spend(STEP + density.cost, density.n_direct)
        phi, values = coefficients_at(density, theta), np.zeros(len(parts))
        job = density, phi, parts, values, self._has_proxy, with_value
        pool, threads = self._pool, self._threads if self._pool else 1
        others = [pool.submit(_add_parts, *job, k, threads) for k in range(1, threads) if pool]
        _add_parts(*job, 0, threads)
        for other in others:
            other.result()
        for k in range(1, len(parts)):
            parts[0] += parts[k]
        value = sum(values.tolist()) + add_base(density, theta, parts[0], gradient)
        return density.power * value if math.isfinite(value) else -math.inf, gradient


@jit
def _add_parts(
    density: Density,
    phi: np.ndarray,
    gradients: np.ndarray,
    values: np.ndarray,
    has_proxy: bool,
    with_value: bool,
    thread: int,
    threads: int,
) -> None:
    """Write the values and the gradients in φ of one thread's parts. The first has the proxy."""
    for k in range(thread, len(values), threads):
        if k == 0 and has_proxy:
            values[k] = write_proxy(density, phi, gradients[k])
        else:
            gradients[k].fill(0.0)
        values[k] += add_direct_part(density, phi, gradients[k], k, len(values), with_value)
