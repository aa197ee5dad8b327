"""How kernels are compiled: once on a machine, whatever the model.

Kernels are serial, because numba's OpenMP threads do not survive PyMC's fork. Full ``fastmath`` is
never used: it removes the NaN checks that reject an invalid state.
"""

import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from typing import Any
from uuid import uuid4

import numba
import numpy as np


@cache
def _fingerprint(module: str) -> str:
    """Hash the source of a module, and of all that it imports from this package."""
    source = inspect.getsource(sys.modules[module])
    imports = re.findall(r"^from (pymc_tall\S*) import (.+)", source, re.M)
    names = [p + end for p, rest in imports for end in ["", *(f".{n}" for n in rest.split(", "))]]
    found = (name for name in names if name in sys.modules)
    # A package's own file holds no kernel, and the top one imports everything.
    parts = [source, *(_fingerprint(x) for x in found if not hasattr(sys.modules[x], "__path__"))]
    return sha256("".join(parts).encode()).hexdigest()[:12]


def _shared_safely(kernel: Any) -> Any:
    """Let processes share a kernel's cache with no lock, which a file system may not have.

    numba numbers its files, so two processes could give one name to two signatures. With random names
    a race can only lose an entry, and then the kernel is compiled again. So it is if a write fails.
    """
    cache, save = kernel._cache, kernel._cache.save_overload
    pattern = cache._cache_file._data_name_pattern
    cache._cache_file._data_name = lambda _: pattern.format(number=uuid4().int % 2**63)

    def save_if_possible(*arguments: Any) -> None:
        with suppress(OSError):
            save(*arguments)

    cache.save_overload = save_if_possible
    return kernel


def check_enabled() -> None:
    """Refuse to go on without the compiler. Kernels that hold pointers cannot run as Python."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError(
            "pymc_tall reads rows only in compiled code, but NUMBA_DISABLE_JIT is set. Unset it, "
            "and start Python again."
        )


def compiler(**options: Any) -> Callable:
    """Return ``numba.njit`` with a cache that is never stale."""

    def decorate(function: Callable) -> Any:
        if numba.config.DISABLE_JIT:  # the import must still work; see ``check_enabled``
            return function
        # numba watches only a function's own file, not its callees'. It files code by this name.
        function.__qualname__ += f"_{_fingerprint(function.__module__)}"
        try:
            return _shared_safely(numba.njit(cache=True, error_model="numpy", **options)(function))
        except RuntimeError:  # no folder is writable, so each process compiles for itself
            return numba.njit(error_model="numpy", **options)(function)

    return decorate


jit = compiler(nogil=True, no_cfunc_wrapper=True)
pointed_jit = compiler(nogil=True)  # for those that a ``Pointer`` holds
# For kernels that only other kernels call. Leaving out the wrappers shortens the first compilation.
inner_jit = compiler(no_cpython_wrapper=True, no_cfunc_wrapper=True)
# For those that run on each block of rows, and make no array. Counting references to their arrays
# would take as long as their arithmetic, and make threads wait for each other.
BARE = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
bare_jit = compiler(**BARE)
in_lanes = compiler(fastmath={"reassoc", "contract"}, **BARE)  # for those with sums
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
