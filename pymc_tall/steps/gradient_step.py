"""What the methods that follow the stochastic gradient share."""

from itertools import chain
from typing import Any

import numpy as np
from scipy import stats

from pymc_tall._errors import NotTallError
from pymc_tall.fit.jumps import has_jump, has_jump_in_reach
from pymc_tall.fit.result import Setup
from pymc_tall.model.reader import ModelReader
from pymc_tall.model.split import Split
from pymc_tall.steps import arguments
from pymc_tall.steps.base import TallStep


class GradientStep(TallStep):
    """They never evaluate the density, so it must be continuous."""

    def __init__(self, vars: Any = None, *, control_variate: bool = True, **shared: Any) -> None:
        taylor = arguments.choice("control_variate", control_variate, (True, False))
        self._needs = self._needs._replace(taylor=taylor)
        super().__init__(vars, **shared)

    def _inspect(self, reader: ModelReader, split: Split) -> None:
        self._comparisons = reader.comparisons()

    def _check_continuous(self, setup: Setup) -> None:
        def comparisons(theta: np.ndarray) -> list[np.ndarray]:
            theta = setup.to_model(theta)
            phi = setup.model.coefficients(theta[None])[0]
            exact = zip(setup.proxy.terms, setup.proxy.exact)  # all rows with a jump in reach
            of_rows = (term.comparisons(rows.batch, phi) for term, rows in exact)
            return [*self._comparisons(theta), *chain(*of_rows)]

        thetas, density = setup.pilot.thetas, setup.density()
        farthest = np.sort(
            np.argsort(np.abs(stats.zscore(thetas)).max(axis=1))[-16:]
        )  # they span it
        if has_jump_in_reach(density, comparisons, thetas) or has_jump(density, thetas[farthest]):
            raise NotTallError(
                "The log-density jumps as the parameters change, as with a switch between two "
                f"levels. {type(self).__name__} follows gradients, which do not see a jump. Smooth "
                "it with a sigmoid, or use ExactMH."
            )
