"""Points at which to check a split. Draws alone will not do: a stuck chain repeats one."""

from dataclasses import replace

import numpy as np

from pymc_tall.kernels.density import quietly
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.model.split import Split

_TRIAL_ROWS = 200  # enough to tell a step that stays in reach of the data from one that does not
_SHRINKS = 0.25 ** np.arange(16)  # down to 1e-9, for predictors in any units
_STRETCH = 3  # from draws into the posterior's tails
_LENGTHS = 0.7, 1.3  # about 1, but unequal, so that errors in two parameters cannot cancel


def logps(split: Split, thetas: np.ndarray) -> np.ndarray:
    """Return base + rows at each θ, in one pass."""
    base = np.array([State.at(split.base.prior, theta).logp for theta in thetas])
    return base + _rows(split, thetas)


def _rows(split: Split, thetas: np.ndarray) -> np.ndarray:
    phis = list(split.coefficients(thetas))
    return sum((term.totals(phis) for term in split.terms), np.zeros(len(thetas)))


@quietly()
def probes(split: Split, draws: np.ndarray) -> np.ndarray:
    """Return points on opposite sides of the draws: in their tails, and about 1 away."""
    some = [term.on(np.arange(min(term.rows.n, _TRIAL_ROWS))) for term in split.terms]
    trial, centre = replace(split, terms=some), draws[0]
    lowest = _rows(trial, draws[:1])[0] - trial.n_rows

    def shortened(step: np.ndarray) -> np.ndarray:
        """Stay in the support, and lose at most 1 a row, beyond which formulas overflow."""
        for point in centre + _SHRINKS[:, None] * step:
            in_support = np.isfinite(State.at(split.base.prior, point).logp)
            if in_support and _rows(trial, point[None])[0] >= lowest:
                break
        return point - centre

    rng, steps = np.random.default_rng(0), []
    direction = rng.choice([-1, 1], len(centre)) * rng.uniform(*_LENGTHS, len(centre))
    for sign in (1, -1):
        step = np.zeros_like(centre)
        for where in split.parameters.slices:  # a narrow variable must not hold the others back
            alone = np.zeros_like(centre)
            alone[where] = sign * direction[where]
            step += shortened(alone)
        steps.append(step)
        if len(draws) > 1:
            steps.append(sign * _STRETCH * (draws[-1] - centre))
    return centre + np.array([shortened(step) for step in steps])
