"""Products with a sparse vector: ``values[first:last]``, at ``places[first:last]``, which ascend.

Sparse matrices here often hold dense blocks. A run of neighbouring places goes through SIMD lanes,
which is several times quicker than one place at a time.
"""

from typing import Any

import numpy as np

from pymc_tall._jit import BARE, add_scaled, compiler, dot

_SHORTEST_RUN, _RUN = 16, 256  # one that repays a call; and so many places are looked at together
_inlined = compiler(forceinline=True, **BARE)
_signed: Any = np.int64  # numba's int() leaves a number unsigned, and mixing the two kinds is slow


@_inlined
def _is_run(places: np.ndarray, first: int, last: int) -> bool:
    count = last - first
    return count >= _SHORTEST_RUN and places[last - 1] - places[first] == count - 1


@_inlined
def _each(first: int, last: int) -> range:
    return range(np.uint64(first), np.uint64(last))  # unsigned, so never tested for −1


@_inlined
def dot_at(values: np.ndarray, places: np.ndarray, first: int, last: int, x: np.ndarray) -> float:
    """Return its product with x."""
    total, start, last = 0.0, _signed(first), _signed(last)
    while start < last:
        end = min(start + _RUN, last)
        if _is_run(places, start, end):
            total += dot(values[start:end], x[places[start] :])
        else:
            for p in _each(start, end):
                total += values[p] * x[places[p]]
        start = end
    return total


@_inlined
def add_at(
    values: np.ndarray, places: np.ndarray, first: int, last: int, factor: float, out: np.ndarray
) -> None:
    """Add a multiple of it to ``out``."""
    start, last = _signed(first), _signed(last)
    while start < last:
        end = min(start + _RUN, last)
        if _is_run(places, start, end):
            add_scaled(out[places[start] :][: end - start], factor, values[start:])
        else:
            for p in _each(start, end):
                out[places[p]] += factor * values[p]
        start = end


@_inlined
def take_scaled(
    x: np.ndarray, places: np.ndarray, first: int, last: int, factor: float, values: np.ndarray
) -> None:
    """Set its values to a multiple of x at its places."""
    if _is_run(places, first, last):
        out, run = values[first:last], x[places[first] :]
        for i in range(len(out)):
            out[i] = factor * run[i]
    else:
        for p in _each(first, last):
            values[p] = factor * x[places[p]]
