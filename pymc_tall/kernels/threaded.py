"""A density whose exact rows are shared out among threads."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np

from pymc_tall._meter import STEP, spend
from pymc_tall.kernels.density import (
    Density,
    add_base,
    add_exact_part,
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
        room = density.n_exact // max(_FEWEST_ROWS, _ROWS_A_COEFFICIENT * size)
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
        spend(STEP + self.density.cost, self.density.n_exact)
        phi, parts = coefficients_at(self.density, theta), self._gradients
        values = np.zeros(len(parts))

        def add(numbers: range) -> None:
            for k in numbers:
                if k == 0 and self._has_proxy:
                    values[k] = write_proxy(self.density, phi, parts[k])
                else:
                    parts[k] = 0
                values[k] += add_exact_part(self.density, phi, parts[k], k, len(parts), with_value)

        self._divide(add)
        for part in parts[1:]:
            parts[0] += part
        gradient = np.zeros(len(theta))
        value = values.sum() + add_base(self.density, theta, parts[0], gradient)
        return value if math.isfinite(value) else -math.inf, gradient

    def _divide(self, add: Callable[[range], None]) -> None:
        numbers, threads = range(len(self._gradients)), self._threads
        if self._pool is None:
            add(numbers)
            return
        others = [self._pool.submit(add, numbers[k::threads]) for k in range(1, threads)]
        add(numbers[::threads])
        for other in others:
            other.result()
