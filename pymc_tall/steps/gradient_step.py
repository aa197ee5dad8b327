"""What the methods that follow the stochastic gradient share."""

from functools import partial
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
        def comparisons(rows: list, theta: np.ndarray) -> list[np.ndarray]:
            phi = setup.model.coefficients(theta[None])[0]
            of_rows = (term.comparisons(x.batch, phi) for term, x in zip(setup.model.terms, rows))
            return [*self._comparisons(theta), *chain(*of_rows)]

        # Rows with a jump in the trust region are exact. A subsample shows those that lie beyond it.
        thetas, base, proxy = setup.pilot.thetas, setup.model.base, setup.proxy
        draws = np.array([setup.to_model(theta) for theta in thetas])
        in_reach = (
            has_jump_in_reach(
                base.density(proxy.polynomial, rows), partial(comparisons, rows), draws
            )
            for rows in (proxy.exact, self._search.job.likelihood.subsample())
        )
        farthest = np.sort(np.argsort(abs(stats.zscore(thetas)).max(axis=1))[-16:])
        if any(in_reach) or has_jump(setup.density(), thetas[farthest]):
            raise NotTallError(
                "The log-density jumps as the parameters change, as with a switch between two "
                f"levels. {type(self).__name__} follows gradients, which do not see a jump. Smooth "
                "it with a sigmoid, or use ExactMH."
            )
