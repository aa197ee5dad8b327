"""How kernels are compiled: once on a machine, whatever the model.

Kernels are serial, because numba's OpenMP threads do not survive PyMC's fork. Full ``fastmath`` is
never used: it removes the NaN checks that reject an invalid state.
"""

import numba
import numpy as np

jit = numba.njit(cache=True, nogil=True, error_model="numpy")
# For kernels that only other kernels call. Leaving out the wrappers shortens the first compilation.
inner_jit = numba.njit(
    cache=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)
# For short links in a chain of calls. LLVM would optimise all that they call once more for each.
inline_jit = numba.njit(cache=True, nogil=True, error_model="numpy", inline="always")


@numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Return a·b. Unlike BLAS, the result does not depend on a number of threads."""
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@inner_jit
def add_scaled(out: np.ndarray, factor: float, a: np.ndarray) -> None:
    """Add ``factor * a`` to ``out``."""
    for i in range(len(out)):
        out[i] += factor * a[i]


@inner_jit
def assign(out: np.ndarray, a: np.ndarray) -> None:
    """Do ``out[:] = a``, which takes numba seconds to compile."""
    for i in range(len(out)):
        out[i] = a[i]
