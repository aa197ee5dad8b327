"""The No-U-Turn sampler (Hoffman & Gelman 2014), with multinomial sampling (Betancourt 2017).

A transition satisfies detailed balance for its density, so it can serve as a Metropolis proposal.
Momenta live in whitened coordinates, where they are standard normal.
"""

import math
from functools import lru_cache

import numpy as np

from pymc_tall._jit import add_scaled, assign, dot, inner_jit, jit
from pymc_tall._linking import Box
from pymc_tall.kernels.density import Density, log_density_at
from pymc_tall.kernels.propose.metric import DenseMetric, colour, whiten_gradient

MAX_DEPTH = 10  # as in Stan and PyMC
DIVERGENCE = 1000.0  # an energy error beyond this ends the trajectory
# What is kept of the open subtree of each size: its first momentum, the one before, the sum before.
_FIRST, _PREVIOUS, _SUM_BEFORE = range(3)


@inner_jit
def _turned(level: int, last: np.ndarray, total: np.ndarray, subtrees: np.ndarray) -> bool:
    """Say whether the subtree of 2**level points that ends with momentum ``last`` makes a U-turn.

    As in Stan, each half is also tested with one point of the other: a full circle looks straight.
    """
    first, before = subtrees[level, _FIRST], subtrees[level, _SUM_BEFORE]
    right = subtrees[level - 1]
    whole_first = whole_last = left_first = left_last = right_first = right_last = 0.0
    for k in range(len(last)):
        whole = total[k] - before[k]
        left = right[_SUM_BEFORE, k] - before[k] + right[_FIRST, k]
        rest = total[k] - right[_SUM_BEFORE, k] + right[_PREVIOUS, k]
        whole_first += whole * first[k]
        whole_last += whole * last[k]
        left_first += left * first[k]
        left_last += left * right[_FIRST, k]
        right_first += rest * right[_PREVIOUS, k]
        right_last += rest * last[k]
    return min(whole_first, whole_last, left_first, left_last, right_first, right_last) <= 0


@lru_cache(maxsize=1)
@jit
def boxed(rng: np.random.Generator) -> Box:
    """Return the generator for ``nuts``. To convert it each time would take as long as NUTS does."""
    return Box(rng)


@jit
def nuts(
    density: Density,
    metric: DenseMetric,
    step_size: float,
    max_depth: int,
    theta: np.ndarray,
    logp: float,
    gradient: np.ndarray,
    generator: Box,
) -> tuple[np.ndarray, float, np.ndarray, int, float, float, bool]:
    """Make one transition.

    Returns the new θ, log density and gradient; then the number of leapfrog steps, their mean
    acceptance probability, the energy, and whether the trajectory diverged.
    """
    d, rng = len(theta), generator.value
    # The trajectory's two ends, backward and forward.
    thetas, momenta, forces = np.empty((2, d)), np.empty((2, d)), np.empty((2, d))
    total = np.empty(d)  # the sum of all momenta
    for k in range(d):
        total[k] = rng.standard_normal() * (metric.scale[k] > 0)
    for end in range(2):
        assign(thetas[end], theta)
        assign(momenta[end], total)
        whiten_gradient(metric, gradient, forces[end])
    start_energy = 0.5 * dot(total, total) - logp

    chosen, chosen_gradient = theta.copy(), gradient.copy()
    chosen_logp, chosen_energy = logp, start_energy
    pick, pick_gradient = np.empty(d), np.empty(d)  # the choice within the newest half
    pick_logp = pick_energy = 0.0
    subtrees = np.empty((max_depth + 1, 3, d))
    velocity, here = np.empty(d), np.empty(d)
    log_weight, acceptance, n_steps, diverging, turning = 0.0, 0.0, 0, False, False

    for depth in range(max_depth):
        end = 1 if rng.random() < 0.5 else 0
        x, p, force = thetas[end], momenta[end], forces[end]
        epsilon = step_size if end else -step_size
        half_log_weight = -math.inf
        for leaf in range(1 << depth):
            opening = 0  # subtrees of up to 2**opening points start at this leaf
            while opening < depth and leaf % (2 << opening) == 0:
                opening += 1
            for level in range(opening + 1):
                assign(subtrees[level, _PREVIOUS], p)
                assign(subtrees[level, _SUM_BEFORE], total)

            add_scaled(p, epsilon / 2, force)
            colour(metric, p, velocity)
            add_scaled(x, epsilon, velocity)
            value = log_density_at(0, (density, x, here))
            whiten_gradient(metric, here, force)
            add_scaled(p, epsilon / 2, force)
            n_steps += 1

            energy = 0.5 * dot(p, p) - value
            diverging = not abs(energy - start_energy) < DIVERGENCE
            if diverging:
                break
            acceptance += math.exp(min(0.0, start_energy - energy))
            half_log_weight = np.logaddexp(half_log_weight, start_energy - energy)
            if math.log(rng.random()) <= start_energy - energy - half_log_weight:
                assign(pick, x)
                assign(pick_gradient, here)
                pick_logp, pick_energy = value, energy

            add_scaled(total, 1.0, p)
            for level in range(opening + 1):
                assign(subtrees[level, _FIRST], p)
            for level in range(1, depth + 1):
                if (leaf + 1) % (1 << level) == 0:
                    turning |= _turned(level, p, total, subtrees)
            if turning:
                break
        if diverging or turning:  # the new half is dropped whole, which keeps the move reversible
            break
        if math.log(rng.random()) < half_log_weight - log_weight:
            assign(chosen, pick)
            assign(chosen_gradient, pick_gradient)
            chosen_logp, chosen_energy = pick_logp, pick_energy
        log_weight = np.logaddexp(log_weight, half_log_weight)
        for k in range(d):  # the whole trajectory, seen as a subtree that grew towards this end
            subtrees[depth + 1, _FIRST, k] = momenta[1 - end, k]
            subtrees[depth + 1, _SUM_BEFORE, k] = 0.0
        if _turned(depth + 1, p, total, subtrees):
            break
    acceptance /= n_steps
    return chosen, chosen_logp, chosen_gradient, n_steps, acceptance, chosen_energy, diverging
