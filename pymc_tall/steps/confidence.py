"""The confidence sampler."""

from typing import Any

import numpy as np

from pymc_tall.kernels.confidence import ConfidenceTest
from pymc_tall.proxy.residuals import Residuals
from pymc_tall.steps import arguments
from pymc_tall.steps.metropolis import MetropolisStep


class ConfidenceMH(MetropolisStep):
    """Metropolis–Hastings that reads rows only until its decision is clear."""

    def __init__(
        self, vars: Any = None, *, delta: float = 0.01, bound: str = "betting", **shared: Any
    ) -> None:
        self._delta = arguments.number("delta", delta, below=1)
        self._rule = arguments.choice("bound", bound, ("betting", "bernstein", "serfling"))
        super().__init__(vars, **shared)

    def _test(self, residuals: Residuals, rng: np.random.Generator) -> ConfidenceTest:
        return ConfidenceTest(residuals, rng, self._delta, self._rule)

    def _guarantee(self) -> str:
        return f"each decision is that of full-data MH with probability at least {1 - self._delta:g}"
