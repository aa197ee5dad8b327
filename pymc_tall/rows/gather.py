"""Move rows from a large array into columns, at the speed of memory and not at its latency."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from pymc_tall._jit import jit

_AHEAD = 4096  # bytes on their way from memory: enough to hide its latency, yet stay in the cache
_CACHE_LINE = 64  # bytes that a processor loads at once


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    """Ask the processor to start loading an address. numba has no function for it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])

    return numba.void(numba.intp), generate


@jit
def _gather(array: np.ndarray, positions: np.ndarray, out: np.ndarray) -> None:
    width, (row_stride, stride) = array.shape[1], array.strides
    jump = max(_CACHE_LINE // max(abs(stride), 1), 1)  # the columns that share a cache line
    ahead, last = _AHEAD // max(8 * width, _CACHE_LINE) + 1, len(positions) - 1
    for i in range(len(positions)):
        coming = np.intp(array.ctypes.data) + positions[min(i + ahead, last)] * row_stride
        j = 0
        while j < width:
            _prefetch(coming + j * stride)
            j += jump
        _prefetch(coming + (width - 1) * stride)
        for j in range(width):
            out[j, i] = array[np.uintp(positions[i]), j]


def gather(array: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return ``array[positions]`` in column-major order."""
    if len(positions) and not 0 <= positions.min() <= positions.max() < len(array):
        raise IndexError("a position is beyond the rows")
    bits = f"u{array.itemsize}"  # one kernel serves all types of a size
    out = np.empty((array.shape[1], len(positions)), array.dtype)
    _gather(array.view(bits), positions, out.view(bits))
    return out.T


@jit
def search(ascending: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Do ``searchsorted``, all targets in step, so that their reads from memory overlap."""
    found, length = np.zeros(len(targets), np.int64), len(ascending)
    while length > 1:
        half = length // 2
        for i in range(len(targets)):
            found[i] += half * (ascending[np.uintp(found[i] + half - 1)] < targets[i])
        length -= half
    return found
