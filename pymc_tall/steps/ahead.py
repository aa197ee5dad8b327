"""On a machine's first fit, compile the largest kernels on a second core.

Meanwhile the first process reads the model and compiles its priors. numba's cache joins the two, so
whatever happens to the second process costs only time.
"""

import subprocess
import sys
from functools import cache
from pathlib import Path

import numba
import numpy as np
from numba import typeof, types

from pymc_tall._linking import box_of
from pymc_tall.formula.loops import MATRIX, loop
from pymc_tall.formula.operations import Op
from pymc_tall.formula.program import PROGRAM, run_intervals
from pymc_tall.kernels import cholesky, density, predictors, transport
from pymc_tall.kernels.direct_rows import NO_ROWS, add_rows
from pymc_tall.kernels.propose.metric import DenseMetric
from pymc_tall.kernels.propose.nuts import nuts
from pymc_tall.proxy import kinds, region
from pymc_tall.rows import gather

# The package's own __init__ would import PyMC, which takes seconds and which no kernel needs.
_SCRIPT = """
import sys, types
sys.modules["pymc_tall"] = package = types.ModuleType("pymc_tall")
package.__path__ = sys.argv[1:2]
from pymc_tall.steps.ahead import compile_common
compile_common(sys.argv[2] == 'True')
"""


def compile_common(has_effects: bool) -> None:
    """Compile what nearly every fit runs, but for the kernels that it would reach first."""
    vector, number, whole, rows = types.float64[::1], types.float64, types.int64, typeof(NO_ROWS)
    handle, rng = density.DENSITY, box_of(typeof(np.random.default_rng()))
    metric, design, batch = map(typeof, (DenseMetric.diagonal(np.ones(1)), *NO_ROWS[2:4]))
    unchanged, pattern = transport.UNCHANGED, typeof(transport.UNCHANGED.columns)
    coordinates, pushed = typeof(unchanged), typeof(unchanged.workspace(0))
    one = np.ones(1)
    position = typeof(region.Position(one, one, one, True, one))
    for_effects = [  # their priors keep the first process busy for longer
        (add_rows, rows, vector, vector, whole, whole, types.boolean),
        (cholesky.factorise, pattern, vector, pattern, pattern),
        (transport.push_forward, coordinates, vector, pushed),
        (transport.pull_back, coordinates, pushed, vector),
    ]
    # The first process comes to these last. It meets this one among small kernels, and repeats few.
    arithmetic = Op.DIV, Op.ABS, Op.ADD, Op.CHAIN, Op.MUL, Op.SUB, Op.SWITCH
    for kernel, *arguments in [
        (predictors.predict, design, batch, MATRIX),
        (predictors.add_gradient, design, batch, MATRIX, vector),
        *for_effects * has_effects,
        (nuts, handle, metric, number, whole, vector, number, vector, rng),
        (predictors.add_squares, design, batch, MATRIX, vector),
        (run_intervals, PROGRAM, MATRIX, MATRIX, MATRIX),
        (density.locate, handle, vector),
        (region.located, vector, MATRIX, MATRIX, MATRIX, vector, vector, types.int64[::1]),
        (kinds.move_factors, whole, types.boolean, vector, vector, position, position),
        *((loop(("lo", "hi"), op), MATRIX, MATRIX, *[whole] * 5) for op in arithmetic),
        (gather.search, vector, vector),
        (predictors.add_products, MATRIX, MATRIX, types.int64[::1], MATRIX),
        (density.in_model, handle, vector),
    ]:
        kernel.compile(tuple(arguments))


@cache
def compile_ahead(has_effects: bool) -> subprocess.Popen | None:
    """Start the second process, if there is a core for it and an empty cache that it can fill."""
    folder = nuts.stats.cache_path
    if numba.config.NUMBA_NUM_THREADS < 2 or not folder:
        return None
    if any(Path(folder).glob(f"*{nuts.py_func.__qualname__}*")):
        return None
    if not sys.executable or hasattr(sys, "frozen"):  # Python is embedded in another program
        return None
    command = [
        sys.executable,
        "-P",
        "-c",
        _SCRIPT,
        str(Path(__file__).parents[1]),
        str(has_effects),
    ]
    try:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    except OSError:  # as under a limit on processes or memory
        return None
