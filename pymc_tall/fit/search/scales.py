"""Find the parameters that a climb must leave alone: the scales of a hierarchy."""

from itertools import product

import numpy as np

from pymc_tall.fit.job import Job
from pymc_tall.fit.probing import FEW_ENTRIES, NUDGE, bends, with_entry
from pymc_tall.kernels.density import Density, coefficients_at
from pymc_tall.kernels.propose.proposal import State

_FAR = 50  # on the log scale: so far out, a density that has a maximum is falling
_EXPONENTIAL = 10  # a change in log φ over that distance again, which no power of θ would give


def find_scales(job: Job) -> np.ndarray:
    """Mark the entries of each variable that acts as a scale.

    Such a variable enters non-linearly, and larger variables could have the same effect on φ, if it
    has any. Maximising sends a scale to 0 in a centred model, and far too high in a non-centred one.
    """
    model, rng = job.model, job.rng
    prior, blocks, initial = model.base.prior, model.parameters.slices, model.parameters.initial
    theta = initial + rng.normal(0, NUDGE, len(initial))
    phi, gradient = coefficients_at(prior, theta), State.at(prior, theta).gradient

    def response(part: slice) -> tuple[np.ndarray, bool]:
        """Return the coefficients that some entries of θ move, and whether they enter curved."""
        step = np.zeros(len(theta))
        step[part] = rng.uniform(NUDGE / 2, NUDGE, len(step[part]))
        phis = [coefficients_at(prior, x) for x in (theta + step, theta - step)]
        slopes = [State.at(prior, x).gradient[part] for x in (theta + step, theta - step)]
        is_curved = bends(phis[0], phi, phis[1]) or bends(slopes[0], gradient[part], slopes[1])
        return phis[0] != phi, is_curved

    def sets_a_prior(block: slice) -> bool:
        """Say whether a variable changes the slopes of another, whose several entries the rows read."""
        step = np.zeros(len(theta))
        step[block] = NUDGE
        changed = State.at(prior, theta + step).gradient != gradient
        return any(changed[b].sum() > 1 and moved.any() for b, (_, moved) in zip(blocks, reaches))

    is_scale = np.zeros(len(theta), bool)
    reaches = [(block.stop - block.start, response(block)[0]) for block in blocks]
    for block, (size, reach) in zip(blocks, reaches):
        # A covariance matrix may have more entries than the effects that it is for.
        least = size if reach.any() or not sets_a_prior(block) else 1
        larger = [(s, moved) for s, moved in reaches if s > least]
        # One variable may hold the scales of several others, and one scale may serve several.
        entries = [slice(k, k + 1) for k in range(block.start, block.stop)[: FEW_ENTRIES + 1]]
        for part in (entries if size <= FEW_ENTRIES else [block]) if larger else []:
            moved, curved = response(part)
            # A variable can stand in for a scale only if it has an entry for each φ that both move.
            mimics = [m for s, m in larger if s + 1 >= (m & moved).sum()]
            is_mimicked = bool(mimics) and (np.any(mimics, axis=0) & ~job.is_mixed)[moved].all()
            is_scale[part] = curved and is_mimicked
    return is_scale


def collapsing(density: Density, theta: np.ndarray, places: list[int]) -> np.ndarray:
    """Mark those ``places`` along whose logarithm the density rises without end.

    So does the scale of a prior that is written as a Potential over rows, while its effects are equal.
    """
    found = np.zeros(len(theta), bool)
    for j, sign in product(places, (-1, 1)):
        ends = [with_entry(theta, j, theta[j] + sign * far) for far in (_FAR, 2 * _FAR)]
        near, far = (coefficients_at(density, x) for x in ends)
        is_logarithm = np.nan_to_num(abs(np.log(far / near))).max() > _EXPONENTIAL
        near, far = (State.at(density, x).logp for x in ends)
        found[j] |= is_logarithm and far > near + _FAR
    return found
