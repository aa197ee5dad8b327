"""Signs that shards cannot be combined, or were combined wrongly."""

from collections.abc import Iterator

import arviz as az
import numpy as np
from scipy import stats

from pymc_tall.shards.gaussian import natural
from pymc_tall.shards.shard import Shard

_MISFIT = 3.0  # a model that is somewhat wrong spreads the shards' means this much further, squared
_FALSE_ALARMS = 1e-3  # the chance that any sound shard lies further out
_FEWEST_EFFECTIVE = 100  # draws, for a mean that is good to 0.1 sd
_LARGEST_SD_RATIO = 3  # random shards of one size should have nearly the same sds
# Every combiner is approximate. On a near-Gaussian posterior, sound ones are about 0.1 sd off.
_LARGEST_BIAS, _LARGEST_WIDTH = 0.25, 1.4
_FEWEST_DISTINCT = 0.2  # of the draws: a kernel product that finds no overlap repeats itself


def about_shards(shards: list[Shard], likelihood_power: float) -> Iterator[str]:
    """Yield what is wrong with the shards' own draws."""
    if any(shard.several_modes for shard in shards):
        yield "some have several modes, and may have settled in different ones"
    scalars = (x for shard in shards for x in np.moveaxis(shard.thetas, -1, 0))
    if not min(float(az.ess(x)) if np.ptp(x) else 0 for x in scalars) > _FEWEST_EFFECTIVE:
        yield "some chains mix too slowly"
    draws = np.array([shard.thetas.reshape(-1, shard.thetas.shape[-1]) for shard in shards])
    # Medians, so that a few bad shards stand out and do not drag the rest with them.
    gaps = draws.mean(axis=1) - np.median(draws.mean(axis=1), axis=0)
    squares = np.einsum("si,sij,sj->s", gaps, natural(draws)[0], gaps) / likelihood_power
    if squares.max() > _MISFIT * stats.chi2.isf(_FALSE_ALARMS / len(shards), gaps.shape[1]):
        yield f"the mean of one lies {squares.max() ** 0.5:.0f} standard errors from the others'"
    sds = draws.std(axis=1)
    if (ratio := (sds.max(axis=0) / sds.min(axis=0)).max()) > _LARGEST_SD_RATIO:
        yield f"a parameter's sd is {ratio:.0f} times larger in one than in another"


def about_result(thetas: np.ndarray, some: np.ndarray, gradients: np.ndarray) -> Iterator[str]:
    """Yield what is wrong with combined draws, given the full-data gradient at ``some`` of them.

    For right draws from a near-Gaussian posterior, θ + Σg is the mean at every θ.
    """
    sd = thetas.std(axis=0)
    offsets = (some - thetas.mean(axis=0)) / sd
    newton = gradients @ np.atleast_2d(np.cov(thetas.T)) / sd
    errors = offsets + newton
    bias = np.abs(errors.mean(axis=0)) - 2 * errors.std(axis=0) / len(some) ** 0.5
    if not bias.max() < _LARGEST_BIAS:
        yield f"the gradient of all rows puts a combined mean about {bias.max():.1f} sds off"
    widths = np.sqrt(np.abs((offsets * newton).sum(axis=0)) / (offsets**2).sum(axis=0))
    if not 1 / _LARGEST_WIDTH < widths.min() <= widths.max() < _LARGEST_WIDTH:
        yield "the curvature of all rows does not match the combined sds"
    if len(np.unique(thetas[:, 0])) < len(thetas) * _FEWEST_DISTINCT:
        yield "their kernel estimates barely overlap"
