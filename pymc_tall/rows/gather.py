"""Copy rows from all over a large array, at the speed of memory and not at its latency."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

_AHEAD = 24  # rows that are on their way from memory at any time


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    """Ask the processor to start loading an address. numba has no function for it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])

    return numba.void(numba.intp), generate


@numba.njit(cache=True, nogil=True)
def _gather(array: np.ndarray, positions: np.ndarray, out: np.ndarray) -> None:
    width, (row_stride, stride) = array.shape[1], array.strides
    jump = max(64 // max(abs(stride), 1), 1)  # the columns that share a cache line
    for i in range(len(positions)):
        row = (
            np.intp(array.ctypes.data) + positions[min(i + _AHEAD, len(positions) - 1)] * row_stride
        )
        for j in range(0, width + jump - 1, jump):
            _prefetch(row + min(j, width - 1) * stride)
        for j in range(width):
            out[j, i] = array[positions[i], j]


def gather(array: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return ``array[positions]`` in column-major order. The positions are not checked."""
    bits = f"u{array.itemsize}"  # one kernel serves all types of a size
    out = np.empty((array.shape[1], len(positions)), array.dtype)
    _gather(array.view(bits), positions, out.view(bits))
    return out.T
