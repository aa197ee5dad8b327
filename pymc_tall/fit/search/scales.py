"""Find the parameters that a climb must leave alone: the scales of a hierarchy."""

from itertools import product

import numpy as np

from pymc_tall.kernels.density import Density, coefficients_at
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.model.split import Split

_MOST_SCALES = 50  # in one variable; each is probed by itself
_NUDGE = 0.1  # small on the unconstrained scale, yet far above rounding
_EXACT = 1e-4  # a change that is undone to this fraction is undone; models may be float32


def find_scales(model: Split, rng: np.random.Generator) -> np.ndarray:
    """Mark the entries of each variable that acts as a scale.

    Such a variable enters non-linearly, and larger variables could have the same effect on φ, if it
    has any. Maximising sends a scale to 0 in a centred model, and far too high in a non-centred one.
    """
    prior, blocks, initial = model.base.prior, model.parameters.slices, model.parameters.initial
    theta = initial + rng.normal(0, _NUDGE, len(initial))
    phi, gradient = coefficients_at(prior, theta), State.at(prior, theta).gradient

    def response(part: slice) -> tuple[np.ndarray, bool]:
        """Return the coefficients that some entries of θ move, and whether they enter curved."""
        step = np.zeros(len(theta))
        step[part] = rng.uniform(_NUDGE / 2, _NUDGE, len(step[part]))
        phis = [coefficients_at(prior, x) for x in (theta + step, theta - step)]
        slopes = [State.at(prior, x).gradient[part] for x in (theta + step, theta - step)]
        return phis[0] != phi, _bends(phis, phi) or _bends(slopes, gradient[part])

    def sets_a_prior(block: slice) -> bool:
        """Say whether a variable changes the slopes of another, whose several entries the rows read."""
        step = np.zeros(len(theta))
        step[block] = _NUDGE
        changed = State.at(prior, theta + step).gradient != gradient
        return any(changed[b].sum() > 1 and moved.any() for b, (_, moved) in zip(blocks, reaches))

    is_scale = np.zeros(len(theta), bool)
    reaches = [(block.stop - block.start, response(block)[0]) for block in blocks]
    for block, (size, reach) in zip(blocks, reaches):
        # A covariance matrix may have more entries than the effects that it is for.
        least = size if reach.any() or not sets_a_prior(block) else 1
        larger = [(s, moved) for s, moved in reaches if s > least]
        # One variable may hold the scales of several others, and one scale may serve several.
        entries = [slice(k, k + 1) for k in range(block.start, block.stop)[: _MOST_SCALES + 1]]
        for part in (entries if size <= _MOST_SCALES else [block]) if larger else []:
            moved, curved = response(part)
            # A variable can stand in for a scale only if it has an entry for each φ that both move.
            mimics = [m for s, m in larger if s + 1 >= (m & moved).sum()]
            is_scale[part] = curved and bool(mimics) and np.any(mimics, axis=0)[moved].all()
    return is_scale


def _bends(ends: list[np.ndarray], middle: np.ndarray) -> bool:
    """Say whether three evenly spaced values leave a straight line by more than rounding."""
    return bool(np.any(np.abs(ends[0] + ends[1] - 2 * middle) > 1e-3 * np.abs(ends[0] - ends[1])))


def collapsing(density: Density, theta: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Mark those ``places`` along whose logarithm the density rises without end.

    So does the scale of a prior that is written as a Potential over rows, while its effects are equal.
    """
    found = np.zeros(len(theta), bool)
    for j, sign in product(places, (-1, 1)):
        ends = [theta + sign * far * (np.arange(len(theta)) == j) for far in (50, 100)]
        near, far = (coefficients_at(density, x) for x in ends)
        is_logarithm = np.nan_to_num(abs(np.log(far / near))).max() > 10
        found[j] |= (
            is_logarithm and State.at(density, ends[1]).logp > State.at(density, ends[0]).logp + 50
        )
    return found
