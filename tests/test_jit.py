"""Compiled code follows its source, and needs no writable folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pymc_tall
from pymc_tall.steps import ahead
from tests.helpers import KERNELS_ONLY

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
    before, after = vector.read_text("utf-8").split("return (m * _power_of_two(half)")
    vector.write_text(f"{before}return 2 * (m * _power_of_two(half){after}", "utf-8")
    assert exp_of_zero() == 2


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
@pytest.mark.slowest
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


def python(script, *arguments, **env):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


LINKING = """
import numba, os, signal
from pymc_tall._linking import table

def stop(*_):
    sys.exit()

def at_first_line(frame, event, argument):
    if frame.f_code.co_name == "link":  # before any try of its own could begin
        raise KeyboardInterrupt

def kernel(k):
    next(faults)()
    return numba.njit(lambda x: x + 1)

signal.signal(signal.SIGTERM, stop)
faults = iter([lambda: signal.raise_signal(signal.SIGTERM), lambda: 1 / 0, lambda: None])
call = table("tried", numba.int64(numba.int64), 1, kernel)
caller = numba.njit(numba.int64(numba.int64), nogil=True)(lambda x: call(0, (x,)))
sys.settrace(at_first_line)
for _ in range(4):
    try:
        print(caller(1))
    except BaseException as error:
        print(type(error).__name__)
"""


def test_whatever_is_raised_while_a_kernel_is_linked_reaches_the_caller():
    raised = ["KeyboardInterrupt", "SystemExit", "ZeroDivisionError"]
    assert python(KERNELS_ONLY + LINKING) == [*raised, "2"]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fcntl")
def test_kernels_are_cached_on_a_file_system_without_locks(tmp_path):
    script = """
import errno, fcntl
def refuse(*_): raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock = fcntl.lockf = refuse
from pymc_tall._jit import dot
print(dot(np.ones(3), np.ones(3)), dot(np.ones(2, int), np.ones(2)), len(dot.stats.cache_hits))
"""
    runs = [python(KERNELS_ONLY + script, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert runs == [["3.0", "2.0", "0"], ["3.0", "2.0", "2"]]


def test_kernels_run_where_the_disk_is_full(tmp_path):
    script = """
import errno, os
def refuse(*_): raise OSError(errno.ENOSPC, "No space left on device")
os.replace = refuse
from pymc_tall._jit import dot
print(dot(np.ones(3), np.ones(3)))
"""
    assert python(KERNELS_ONLY + script, NUMBA_CACHE_DIR=str(tmp_path)) == ["3.0"]


def test_without_the_compiler_the_import_works_and_a_step_says_why_it_cannot():
    script = """
import pymc as pm, pymc_tall as tall, pytest
with pm.Model(), pytest.raises(RuntimeError, match="NUMBA_DISABLE_JIT is set"):
    pm.Normal("y", pm.Normal("mu"), observed=[0.0] * 500)
    tall.ConfidenceMH()
print(tall.__version__)
"""
    assert python(script, NUMBA_DISABLE_JIT="1") == [pymc_tall.__version__]


@pytest.mark.parametrize("executable", ["no such program", "", None])
def test_a_first_fit_goes_on_if_the_second_process_cannot_start(executable, tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 2)
    monkeypatch.setattr(ahead.nuts._cache, "_cache_path", str(tmp_path))  # as on a new machine
    monkeypatch.setattr(ahead, "_SCRIPT", "")
    assert ahead.compile_ahead.__wrapped__(False).wait() == 0
    monkeypatch.setattr(sys, "executable", executable)
    assert ahead.compile_ahead.__wrapped__(False) is None


def test_kernels_run_where_no_cache_can_be_written():
    script = """
from numba.core import caching
def refuse(self): raise PermissionError
caching._CacheLocator.ensure_cache_path = refuse
from pymc_tall._jit import dot
print(dot(np.ones(3), np.ones(3)))
"""
    assert python(KERNELS_ONLY + script) == ["3.0"]
