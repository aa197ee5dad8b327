"""What the methods that follow the stochastic gradient share."""

from typing import Any

import numpy as np
from scipy import stats

from pymc_tall._errors import NotTallError
from pymc_tall.fit.pilot import has_jump
from pymc_tall.fit.result import Setup
from pymc_tall.steps import arguments
from pymc_tall.steps.base import TallStep


class GradientStep(TallStep):
    """They never evaluate the density, so it must be continuous."""

    def __init__(self, vars: Any = None, *, control_variate: bool = True, **shared: Any) -> None:
        taylor = arguments.choice("control_variate", control_variate, (True, False))
        self._needs = self._needs._replace(taylor=taylor)
        super().__init__(vars, **shared)

    def _check_continuous(self, setup: Setup) -> None:
        # Rows with a jump in reach are exact rows, so the proxy posterior shows it.
        thetas = setup.fit.pilot.thetas
        farthest = np.argsort(np.abs(stats.zscore(thetas)).max(axis=1))[-16:]  # they span it
        if has_jump(setup.density(), thetas[np.sort(farthest)]):
            raise NotTallError(
                "The log-density jumps as the parameters change, as with a switch between two "
                f"levels. {type(self).__name__} follows gradients, which do not see a jump. Smooth "
                "it with a sigmoid, or use ExactMH."
            )
