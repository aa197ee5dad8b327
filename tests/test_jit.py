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
