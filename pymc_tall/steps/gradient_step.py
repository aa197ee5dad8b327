"""What the methods that follow the stochastic gradient share."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from scipy import stats

from pymc_tall._errors import NotTallError
from pymc_tall.fit.discontinuities import SMALLEST_JUMP, has_discontinuity, unexplained
from pymc_tall.fit.result import Setup
from pymc_tall.kernels.density import Density
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.model.reader import ModelReader
from pymc_tall.model.split import Split
from pymc_tall.steps import arguments
from pymc_tall.steps.base import TallStep

Comparisons = Callable[[np.ndarray], list[np.ndarray]]

_REACH = 8  # posterior sds: a Gaussian passes it once in 1e15 draws
_LINES = 32  # of each kind, along which comparisons are tried
_CROSSINGS = 4  # of one comparison, that are looked at: its entries all follow one formula
_HALVINGS = 30  # which leave 1e-8 sds between the two sides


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

        # Rows with a jump in the trust region are direct. A subsample shows those that lie beyond it.
        thetas, base, proxy = setup.pilot.thetas, setup.model.base, setup.proxy
        draws = setup.draws(len(thetas))
        in_reach = (
            _has_discontinuity_in_reach(
                base.density(proxy.polynomial, rows), partial(comparisons, rows), draws
            )
            for rows in (proxy.direct, self._search.job.likelihood.subsample())
        )
        farthest = np.sort(np.argsort(abs(stats.zscore(thetas)).max(axis=1))[-16:])
        if any(in_reach) or has_discontinuity(setup.density(), thetas[farthest]):
            raise NotTallError(
                "The log-density jumps as the parameters change, as with a switch between two "
                f"levels. {type(self).__name__} follows gradients, which do not see a jump. Smooth "
                "it with a sigmoid, or use ExactMH."
            )


def _has_discontinuity_in_reach(
    density: Density, comparisons: Comparisons, draws: np.ndarray
) -> bool:
    """Say whether the density jumps where a comparison flips, near the draws or far in their tails."""
    centre = draws.mean(axis=0)
    at_centre = comparisons(centre)
    left = [_CROSSINGS] * len(at_centre)
    for end in _ends(draws):
        for k, (here, there) in enumerate(zip(at_centre, comparisons(end))):
            if left[k] and not np.array_equal(here, there, equal_nan=True):
                left[k] -= 1
                near, far = centre, end
                for _ in range(_HALVINGS):
                    middle = (near + far) / 2
                    is_near = np.array_equal(comparisons(middle)[k], here, equal_nan=True)
                    near, far = (middle, far) if is_near else (near, middle)
                # Chains notice an edge of the support for themselves.
                if (
                    SMALLEST_JUMP
                    < unexplained(*(State.at(density, x) for x in (near, far)))
                    < np.inf
                ):
                    return True
    return False


def _ends(draws: np.ndarray) -> Iterator[np.ndarray]:
    """Yield points on both sides: with one parameter far out, and then with all of them."""
    centre, z, rng = draws.mean(axis=0), stats.zscore(draws), np.random.default_rng(0)
    chosen = rng.permutation(len(centre))[:_LINES]
    alone = z[:, chosen].T @ (draws - centre) / len(draws)  # the others go along with it
    together = rng.choice([-1, 1], (min(_LINES, 2 * len(centre)), len(centre))) * draws.std(axis=0)
    for reach in (_REACH / 4, _REACH):  # the nearer one finds a window that the farther has passed
        for step in (*alone, *together):
            yield from (centre + reach * step, centre - reach * step)
