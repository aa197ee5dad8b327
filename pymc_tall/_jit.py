"""How kernels are compiled: once on a machine, whatever the model.

Kernels are serial, because numba's OpenMP threads do not survive PyMC's fork. Full ``fastmath`` is
never used: it removes the NaN checks that reject an invalid state.
"""

import inspect
import re
import sys
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from typing import Any

import numba
import numpy as np
from filelock import FileLock


@cache
def _fingerprint(module: str) -> str:
    """Hash the source of a module, and of all that it imports from this package."""
    source = inspect.getsource(sys.modules[module])
    imports = re.findall(r"^from (pymc_tall\S*) import (.+)", source, re.M)
    names = [p + end for p, rest in imports for end in ["", *(f".{n}" for n in rest.split(", "))]]
    parts = [source, *(_fingerprint(name) for name in names if name in sys.modules)]
    return sha256("".join(parts).encode()).hexdigest()[:12]


def _locking(kernel: Any) -> Any:
    """Let one process at a time save a kernel. Two could give one file's name to two signatures."""
    cache, save = kernel._cache, kernel._cache.save_overload

    def save_in_turn(*arguments: Any) -> None:
        with FileLock(f"{cache.cache_path}/pymc_tall.lock"):
            save(*arguments)

    cache.save_overload = save_in_turn
    return kernel


def compiler(**options: Any) -> Callable:
    """Return ``numba.njit`` with a cache that is never stale."""

    def decorate(function: Callable) -> Any:
        # numba watches only a function's own file, not its callees'. It files code by this name.
        function.__qualname__ += f"_{_fingerprint(function.__module__)}"
        try:
            return _locking(numba.njit(cache=True, error_model="numpy", **options)(function))
        except RuntimeError:  # no folder is writable, so each process compiles for itself
            return numba.njit(error_model="numpy", **options)(function)

    return decorate


jit = compiler(nogil=True)
# For kernels that only other kernels call. Leaving out the wrappers shortens the first compilation.
inner_jit = compiler(no_cpython_wrapper=True, no_cfunc_wrapper=True)
# For those that run on each block of rows, and make no array. Counting references to their arrays
# would take as long as their arithmetic, and make threads wait for each other.
BARE = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
bare_jit = compiler(**BARE)
# For functions of numbers. A loop runs in SIMD lanes only if all that it calls is inside it.
SCALAR = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
scalar_jit = compiler(**SCALAR)
# For short links in a chain of calls. LLVM would optimise all that they call once more for each.
inline_jit = compiler(nogil=True, inline="always")


@compiler(nogil=True, _nrt=False, fastmath={"reassoc", "contract"})
def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Return a·b. Unlike BLAS, the result does not depend on a number of threads."""
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@compiler(nogil=True, fastmath={"reassoc"})
def total(a: np.ndarray) -> float:
    """Return the sum, in SIMD lanes."""
    result = 0.0
    for i in range(len(a)):
        result += a[i]
    return result


@bare_jit
def add_scaled(out: np.ndarray, factor: float, a: np.ndarray) -> None:
    """Add ``factor * a`` to ``out``."""
    for i in range(len(out)):
        out[i] += factor * a[i]


@inner_jit
def assign(out: np.ndarray, a: np.ndarray) -> None:
    """Do ``out[:] = a``, which takes numba seconds to compile."""
    for i in range(len(out)):
        out[i] = a[i]
