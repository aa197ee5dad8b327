"""Compiled code follows its source, and needs no writable folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pymc_tall

SCRIPT = """
import numpy as np
from pymc_tall.formula.operations import Op
from pymc_tall.formula.program import Program, run
code = np.array([[Op.ARGUMENT, 0, 0, 0, 0, 0], [Op.EXP, 1, 0, 0, 0, 0], [Op.OUTPUT, 0, 1, 1, 1, 1]])
print(run(Program(code, np.zeros(3), 2, 1), np.empty((0, 1)), np.zeros((1, 1))).item())
"""


@pytest.mark.slow
def test_an_edit_to_a_callee_reaches_its_cached_caller(tmp_path):
    copy = tmp_path / "pymc_tall"
    shutil.copytree(Path(pymc_tall.__file__).parent, copy, ignore=shutil.ignore_patterns("*.pyc"))

    def exp_of_zero():
        return float(subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path))

    assert exp_of_zero() == 1
    (vector,) = copy.rglob("vector.py")
    vector.write_text(
        vector.read_text("utf-8").replace("return series *", "return 2 * series *"), "utf-8"
    )
    assert exp_of_zero() == 2


def test_kernels_run_where_no_cache_can_be_written():
    script = """
import numpy as np, pymc
from numba.core import caching
def refuse(self): raise PermissionError
caching._CacheLocator.ensure_cache_path = refuse
from pymc_tall._jit import dot
print(dot(np.ones(3), np.ones(3)))
"""
    assert float(subprocess.check_output([sys.executable, "-c", script], env=os.environ)) == 3


FIT = """
import gc, numba, numpy as np, pymc as pm, pymc_tall as tall
x = np.random.default_rng(0).normal(size=(20_000, 3))
with pm.Model():
    pm.Bernoulli("y", logit_p=x[:, 1:] @ pm.Normal("b", shape=2), observed=x[:, 0] > x[:, 1])
    idata = pm.sample(200, step=tall.ConfidenceMH(), chains=1, random_seed=0, progressbar=False)
kernels = [k for k in gc.get_objects() if isinstance(k, numba.core.dispatcher.Dispatcher)]
ours = [k for k in kernels if str(k.py_func.__module__).startswith("pymc_tall")]
print(float(idata.posterior["b"].sum()), *(k.__name__ for k in ours if k.stats.cache_misses))
"""
NEVER_RUN = {"push_forward", "pull_back", "_cubic", "_foreign", "lgamma", "sin_on_r", "pow_on_r"}


@pytest.mark.slow
def test_two_first_fits_at_once_compile_only_what_they_run_and_leave_a_sound_cache(tmp_path):
    def start():
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.Popen(
            [sys.executable, "-c", FIT], env=env, stdout=subprocess.PIPE, text=True
        )

    first, second = (fit.communicate()[0].split() for fit in [start(), start()])
    compiled = {*first[1:], *second[1:]}
    assert "softplus_on_r" in compiled
    assert not compiled & NEVER_RUN
    assert start().communicate()[0].split() == first[:1] == second[:1]  # and it compiles nothing
