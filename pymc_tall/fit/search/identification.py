"""Refuse a posterior that is improper, or too thin for floating point, and notice a one-sided one."""

import numpy as np
from scipy import sparse

from pymc_tall.fit.probing import with_entry
from pymc_tall.fit.search.mode import Peak
from pymc_tall.kernels.density import Density, add_base, coefficients_at
from pymc_tall.kernels.propose.proposal import State
from pymc_tall.model.split import Split
from pymc_tall.proxy.likelihood import Likelihood

_FAR = 1e30  # no proper density is as high this far away
_MOST_SUSPECTS = 200  # each costs a part of a pass
# A Hessian with a unit diagonal is known to about 1e-15. This far along an eigenvector, that error
# reaches 0.1 in the log-density; so something must stop the posterior before.
_REACH = 1e7
_CERTAIN = 1e-9  # the log-probability that is left once separating coefficients have grown so far
_INVOLVED = 1e-3  # of the largest move along such a direction, for a variable to be named
_FEW_SEPARATED = 0.01  # of the rows: a rare category may well have no events


def check_proper(split: Split, likelihood: Likelihood, theta: np.ndarray, few: Density) -> None:
    """Raise for a parameter along which the density never falls. ``few`` has some of the rows."""
    prior = split.base.prior
    suspects: list[tuple[str, np.ndarray]] = []

    def keeps_up(density: Density, where: slice | int, far: float) -> bool:
        moved = with_entry(theta, where, far)
        return State.at(density, moved).logp > State.at(density, theta).logp - 1

    for name, (block, shape, _) in split.parameters.blocks.items():
        if (split.parameters.is_discrete | split.parameters.is_angle)[block].any():
            continue
        for far in filter(lambda far: keeps_up(prior, block, far), (_FAR, -_FAR)):  # noqa: B023
            for k, index in enumerate(np.ndindex(shape), block.start):
                if len(suspects) < _MOST_SUSPECTS and keeps_up(few, k, far):
                    suspects.append((f"{name}{list(index) or ''}", with_entry(theta, k, far)))
    if suspects:
        names, points = zip(*suspects)
        here, *there = likelihood.totals(*(coefficients_at(prior, x) for x in (theta, *points)))
        if loose := sorted({name for name, total in zip(names, there) if total > here - 1}):
            raise ValueError(
                f"The posterior is improper: neither the priors nor the data bound {loose[:5]}. "
                "Give each a proper prior, or take it out of the model."
            )


def check_conditioning(split: Split, mode: Peak, is_dense: np.ndarray) -> None:
    """Raise if rounding hides how the rows curve along a direction that the priors leave open."""
    hessian, prior = sparse.csr_array(mode.expansion.hessian), split.base.prior
    places = np.flatnonzero(is_dense & (hessian.diagonal() < 0))
    scale = (-hessian.diagonal()[places]) ** -0.5
    values, vectors = np.linalg.eigh(-hessian[places][:, places].toarray() * scale * scale[:, None])
    for vector in vectors.T[np.abs(values) < _REACH**-2]:
        h, (with_rows, without) = np.zeros(len(is_dense)), np.zeros((2, len(mode.theta)))
        h[places] = _REACH * scale * vector
        add_base(prior, mode.theta, _REACH * h, with_rows)  # which dwarfs the base
        add_base(prior, mode.theta, 0 * h, without)
        in_theta = (with_rows - without) / _REACH
        step = in_theta * (h @ h) / (in_theta @ in_theta)  # in θ; it moves φ by h where φ is linear
        ends = [State.at(prior, mode.theta + sign * step).logp for sign in (1, -1, 0)]
        if ends[0] + ends[1] - 2 * ends[2] > -1:
            moves = np.abs(step)
            blocks = split.parameters.blocks.items()
            names = [name for name, x in blocks if moves[x[0]].max() > _INVOLVED * moves.max()]
            raise ValueError(
                f"The design is too ill-conditioned for floating point: the columns that {names} "
                "multiply are collinear, or all but, and the priors leave that open. Centre and "
                "scale a predictor before you take its powers or products, as in (t - t.mean()) / "
                "t.std(); drop a redundant column; or narrow the priors."
            )


def is_separated(
    split: Split, likelihood: Likelihood, theta: np.ndarray, is_dense: np.ndarray
) -> bool:
    """Say whether many rows become certain, and none less likely, as some parameters grow."""
    prior, pairs = split.base.prior, list(zip(likelihood.terms, likelihood.batches))
    with_rows, without = np.zeros((2, len(theta)))
    add_base(prior, theta, np.random.default_rng(0).random(len(is_dense)) * is_dense, with_rows)
    add_base(prior, theta, np.zeros(len(is_dense)), without)
    places = np.flatnonzero(with_rows != without)  # those that every row of a term feels
    variables = [places[(x.start <= places) & (places < x.stop)] for x in split.parameters.slices]

    def rows(phi: np.ndarray) -> np.ndarray:
        return np.concatenate([term.log_likelihood(batch, phi) for term, batch in pairs])

    before = rows(phi := coefficients_at(prior, theta))
    for grows in (places, *filter(len, variables), *places[:_MOST_SUSPECTS]):
        after = rows(far := coefficients_at(prior, with_entry(theta, grows, _REACH * theta[grows])))
        changed = after[after != before]
        if len(changed) > _FEW_SEPARATED * len(after) and (np.abs(changed) < _CERTAIN).all():
            here, there = likelihood.totals(phi, far)
            return bool(there >= here)
    return False
