import numpy as np
import pytest


@pytest.fixture
def poor_proxy(monkeypatch):
    """Keep a proxy that set-up would replace by exact rows, so that the residuals matter."""
    monkeypatch.setattr("pymc_tall.fit.misfits._HEAVIER_TAIL", np.inf)
