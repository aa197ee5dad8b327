"""The No-U-Turn sampler (Hoffman & Gelman 2014), with multinomial sampling (Betancourt 2017).

A transition satisfies detailed balance for its density, so it can serve as a Metropolis proposal.
Momenta live in whitened coordinates, where they are standard normal.
"""

import math

import numpy as np

from pymc_tall.kernels.density import Density, log_density
from pymc_tall.kernels.jit import add_scaled, assign, dot, jit
from pymc_tall.kernels.metric import Metric, colour, whiten_gradient
from pymc_tall.kernels.program import logaddexp

MAX_DEPTH = 10
_DIVERGENCE = 1000.0  # an energy error beyond this ends the trajectory


@jit
def nuts(
    density: Density,
    metric: Metric,
    step_size: float,
    theta: np.ndarray,
    logp: float,
    gradient: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, float, np.ndarray, int, float, float, bool]:
    """Make one transition.

    Returns the new θ, log density and gradient; then the number of leapfrog steps, their mean
    acceptance probability, the energy, and whether the trajectory diverged.
    """
    d = len(theta)
    # The trajectory's two ends, backward and forward.
    thetas, momenta, forces = np.empty((2, d)), np.empty((2, d)), np.empty((2, d))
    total = np.empty(d)  # the sum of all momenta
    for k in range(d):
        total[k] = rng.standard_normal()
    for end in range(2):
        assign(thetas[end], theta)
        assign(momenta[end], total)
        whiten_gradient(metric, gradient, forces[end])
    start_energy = 0.5 * dot(total, total) - logp

    chosen, chosen_gradient = theta.copy(), gradient.copy()
    chosen_logp, chosen_energy = logp, start_energy
    pick, pick_gradient = np.empty(d), np.empty(d)  # the choice within the newest half
    pick_logp = pick_energy = 0.0
    # For the open subtree of each size: its first momentum, and the sum of all before it.
    firsts, sums = np.empty((MAX_DEPTH, d)), np.empty((MAX_DEPTH, d))
    velocity, here = np.empty(d), np.empty(d)
    log_weight, acceptance, n_steps, diverging, turning = 0.0, 0.0, 0, False, False

    for depth in range(MAX_DEPTH):
        end = 1 if rng.random() < 0.5 else 0
        x, p, force = thetas[end], momenta[end], forces[end]
        epsilon = step_size if end else -step_size
        half_log_weight = -math.inf
        for leaf in range(1 << depth):
            add_scaled(p, epsilon / 2, force)
            colour(metric, p, velocity)
            add_scaled(x, epsilon, velocity)
            value = log_density(density, x, here)
            whiten_gradient(metric, here, force)
            add_scaled(p, epsilon / 2, force)
            n_steps += 1

            energy = 0.5 * dot(p, p) - value
            diverging = not energy - start_energy < _DIVERGENCE
            if diverging:
                break
            acceptance += math.exp(min(0.0, start_energy - energy))
            half_log_weight = logaddexp(half_log_weight, start_energy - energy)
            if math.log(rng.random()) <= start_energy - energy - half_log_weight:
                assign(pick, x)
                assign(pick_gradient, here)
                pick_logp, pick_energy = value, energy

            for level in range(1, depth + 1):
                if leaf % (1 << level) == 0:
                    assign(firsts[level], p)
                    assign(sums[level], total)
            add_scaled(total, 1.0, p)
            for level in range(1, depth + 1):
                if (leaf + 1) % (1 << level) == 0:
                    turning |= dot(total, p) <= dot(sums[level], p)
                    turning |= dot(total, firsts[level]) <= dot(sums[level], firsts[level])
            if turning:
                break
        if diverging or turning:  # the new half is dropped whole, which keeps the move reversible
            break
        if math.log(rng.random()) < half_log_weight - log_weight:
            assign(chosen, pick)
            assign(chosen_gradient, pick_gradient)
            chosen_logp, chosen_energy = pick_logp, pick_energy
        log_weight = logaddexp(log_weight, half_log_weight)
        if dot(total, momenta[0]) <= 0 or dot(total, momenta[1]) <= 0:
            break
    acceptance /= n_steps
    return chosen, chosen_logp, chosen_gradient, n_steps, acceptance, chosen_energy, diverging
