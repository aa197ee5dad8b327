import signal
import sys

import numpy as np
import pytest
import scipy.linalg  # noqa: F401 (it brings a BLAS of its own, which is limited too)
from threadpoolctl import threadpool_limits

from pymc_tall._meter import OverBudget
from pymc_tall.fit.job import Job

# Beside another worker, BLAS's threads wait for each other, and can be a hundred times slower.
threadpool_limits(1)


@pytest.fixture
def poor_proxy(monkeypatch):
    """Keep a proxy that set-up would replace by direct rows, so that the residuals matter."""
    monkeypatch.setattr("pymc_tall.fit.taylor.misfits._HEAVIER_TAIL", np.inf)


@pytest.fixture
def ctrl_c():
    """Listen for Ctrl-C, which a shell turns off for its background jobs."""
    if sys.platform == "win32":
        pytest.skip("os.kill sends no Ctrl-C there")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def _no_fault_hides_behind_the_floor(request, monkeypatch):
    """Plain NUTS would take over from a bug in set-up, and the test would pass."""
    excuse = Job.excuse

    def strict(job, error):
        if not isinstance(error, OverBudget):
            raise error
        return excuse(job, error)

    if "forgiving" not in request.fixturenames:
        monkeypatch.setattr(Job, "excuse", strict)


@pytest.fixture
def forgiving():
    """Let set-up give up a part that raises, as it does for users."""


@pytest.fixture
def as_written(monkeypatch):
    """Keep Gaussian effects as parameters. Tests of their coordinates need their closed forms."""
    monkeypatch.setattr("pymc_tall.model.reader.chosen", lambda *arguments: (None, {}))
