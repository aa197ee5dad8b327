"""Products with a sparse vector: ``values[first:last]``, at ``places[first:last]``, which ascend.

Sparse matrices here often hold dense blocks. A run of neighbouring places goes through SIMD lanes,
which is several times quicker than one place at a time.
"""

import numpy as np

from pymc_tall._jit import BARE, add_scaled, compiler, dot

_SHORTEST_RUN, RUN = 16, 256  # one that repays a call; and so many places are looked at together
_inlined = compiler(forceinline=True, **BARE)


@_inlined
def _is_run(places: np.ndarray, first: int, last: int) -> bool:
    count = last - first
    return count >= _SHORTEST_RUN and places[last - 1] - places[first] == count - 1


@_inlined
def dot_at(values: np.ndarray, places: np.ndarray, first: int, last: int, x: np.ndarray) -> float:
    """Return its product with x."""
    total = 0.0
    for start in range(int(first), int(last), RUN):
        end = min(start + RUN, int(last))
        if _is_run(places, start, end):
            total += dot(values[start:end], x[places[start] :])
        else:
            for p in range(np.uint64(start), np.uint64(end)):  # unsigned, so never tested for −1
                total += values[p] * x[places[p]]
    return total


@_inlined
def add_at(
    values: np.ndarray, places: np.ndarray, first: int, last: int, factor: float, out: np.ndarray
) -> None:
    """Add a multiple of it to ``out``."""
    for start in range(int(first), int(last), RUN):
        end = min(start + RUN, int(last))
        if _is_run(places, start, end):
            add_scaled(out[places[start] :][: end - start], factor, values[start:])
        else:
            for p in range(np.uint64(start), np.uint64(end)):
                out[places[p]] += factor * values[p]
