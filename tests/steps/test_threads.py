"""The user's cap on threads holds, and chains in parallel share the cores out."""

import os
import subprocess
import sys

import numpy as np
import pymc as pm
import pytest

import pymc_tall as tall
from pymc_tall.rows import memory
from tests.helpers import KERNELS_ONLY, sample

CAPPED = (
    KERNELS_ONLY
    + """
import threading, time, dask.array as da, numpy as np
from pymc_tall.rows.memory import MemoryRows
from pymc_tall.rows.remote import DaskRows

def who(chunk):
    time.sleep(0.01)
    return [threading.get_ident()]

x = np.zeros((64, 1))
for rows in MemoryRows([x], 64, 4), DaskRows([da.from_array(x, 4)], 64, 4, ["x"]):
    print(len(set(rows.sum(who))))
"""
)


@pytest.mark.parametrize("cap", ["1", "3"])
def test_numba_num_threads_caps_every_pass(cap):
    env = os.environ | {"NUMBA_NUM_THREADS": cap}
    done = subprocess.run([sys.executable, "-c", CAPPED], env=env, capture_output=True, text=True)
    assert done.stdout.split() == [cap, cap], done.stderr


def test_chains_in_parallel_start_no_threads_on_each_others_cores(monkeypatch):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), observed=np.random.default_rng(0).normal(size=200_000))
    monkeypatch.setattr(memory, "THREADS", 2)
    monkeypatch.setattr("pymc_tall.steps.request.THREADS", 2)
    step = tall.DelayedAcceptanceMH(model=model)  # a pass for each draw
    monkeypatch.setattr(memory, "ThreadPoolExecutor", None)
    idata = sample(model, step, draws=5, tune=0, cores=2, mp_ctx="fork")
    assert idata.sample_stats["full_passes"].any()
    with pytest.raises(TypeError, match="NoneType"):  # alone, a chain does start them
        sample(model, step, draws=5, tune=0, cores=1)
