"""Find a hierarchy's group scales, by how φ and the base respond to each variable."""

import numpy as np

from pymc_tall.kernels.density import Density, add_base, coefficients_at
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.kernels.recentring import UNCHANGED, Recentring, Run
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

    is_scale = np.zeros(len(theta), bool)
    reaches = [(block.stop - block.start, response(block)[0]) for block in blocks]
    for block, (size, _) in zip(blocks, reaches):
        larger = [(s, moved) for s, moved in reaches if s > size]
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


def fit_recentring(model: Split, posterior: Density, draws: np.ndarray) -> Recentring:
    """Pair each log-scale with the parameters that it multiplies."""
    prior, blocks = model.base.prior, model.parameters.slices
    is_scale = find_scales(model, np.random.default_rng(0))
    theta, parents = draws[-1], np.full(len(is_scale), -1)
    for parent in np.flatnonzero(is_scale)[:_MOST_SCALES]:
        parents[_multiplied_by(prior, blocks, theta, parent) & ~is_scale] = parent
    children = np.flatnonzero(parents >= 0)
    if not len(children):
        return UNCHANGED
    # The rows' part in a parameter's precision grows with the scale. The precision is its
    # gradient's variance.
    total = np.var([State.at(posterior, x).gradient[children] for x in draws[::2]], axis=0)
    shifted = State.at(prior, theta + _NUDGE**2 * (parents >= 0)).gradient
    of_prior = (State.at(prior, theta).gradient - shifted)[children] / _NUDGE**2
    parts = np.zeros(len(theta))
    parts[children] = np.nan_to_num(1 - of_prior / total).clip(0, 1)
    pairs = ((p, block) for p in np.unique(parents[children]) for block in blocks)
    runs = [  # the rate is that of hτ²
        Run(p, block.start, 2.0, (parts * (parents == p))[block], 1.0 * (parents == p)[block])
        for p, block in pairs
    ]
    return Recentring.of([run for run in runs if run.parts.any()], draws.mean(axis=0), 0 * theta)


def _multiplied_by(prior: Density, blocks: list[slice], theta: np.ndarray, t: int) -> np.ndarray:
    """Mark the parameters z for which φ depends on θ[t] only through exp(θ[t]) z."""
    phi, raised = coefficients_at(prior, theta), theta.copy()
    raised[t] += 0.5
    change = coefficients_at(prior, raised) - phi
    with_rows, without = np.zeros((2, len(theta)))
    add_base(prior, theta, 1e3 * change, with_rows)  # large enough to outlast rounding
    add_base(prior, theta, 0 * change, without)
    marked, left = np.zeros(len(theta), bool), change
    for block in blocks:  # a scale may serve several variables, each undoing a part of the change
        trial = marked.copy()
        trial[block] = (with_rows != without)[block]
        if trial[block].sum() > 1 and not trial[t]:
            rest = coefficients_at(prior, np.where(trial, raised * np.exp(-0.5), raised)) - phi
            if np.abs(rest[rest != left]).max(initial=0) < _EXACT * np.abs(change).max():
                marked, left = trial, rest
    return marked & (np.abs(left).max() < _EXACT * np.abs(change).max())
