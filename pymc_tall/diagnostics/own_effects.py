"""Find the entries of θ that belong to one group of rows alone, by probing the model.

Groups are told apart by the bits of their numbers: what changes only when the groups with certain
bits are moved belongs to the one group that has just those bits. So 2 log₂(groups) probes serve all.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_tall.fit.probing import NUDGE, with_entry
from pymc_tall.kernels.density import add_base
from pymc_tall.model.split import Split
from pymc_tall.model.terms.term import Term
from pymc_tall.rows.source import Chunk

_UNREAD, _SHARED = -1, -2  # in place of a group's number


class OwnEffects(NamedTuple):
    """Given all other parameters, these are independent between groups under the prior."""

    places: np.ndarray  # (groups, most effects of one): in θ, and −1 beyond a group's own
    priors: dict[int, np.ndarray]  # by free variable: the group of each entry of its logp, or −1


def own_effects(
    split: Split,
    terms: list[Term],
    codes: np.ndarray,
    entries: Callable[[np.ndarray], list[np.ndarray]],
    theta: np.ndarray,
    is_excluded: np.ndarray,
) -> OwnEffects:
    """``codes`` gives the group of each row of ``terms``; ``entries`` is the reader's."""
    n_groups, parameters = codes.max() + 1, split.parameters
    owners = _of_parameters(split, of_phi := _of_coefficients(split, terms, codes), n_groups, theta)
    _refuse_discrete(split, of_phi, n_groups, theta)
    owners[is_excluded] = _SHARED
    while True:  # a school's effect may be read by no row, but only by the prior of its classes
        parents = _of_parents(split, owners, n_groups, theta)
        if not (is_found := (owners == _UNREAD) & (parents >= 0)).any():
            break
        owners[is_found] = parents[is_found]
    # One entry of a prior may cover several of θ, as with correlated slopes. They go together.
    priors, here = {}, entries(theta)
    for k, block in enumerate(parameters.slices):
        if owners[block].max(initial=-1) >= 0 and len(owners[block]) % len(here[k]) == 0:
            table = owners[block].reshape(len(here[k]), -1)
            last = table.max(axis=1, keepdims=True)
            is_own = ((table == last) | (table == _UNREAD)).all(axis=1)
            priors[k] = np.where(is_own, last[:, 0], -1).clip(-1)

    def by_parameter(k: int) -> np.ndarray:
        block, owners = parameters.slices[k], np.full(len(theta), -1)
        owners[block] = priors[k].repeat(len(owners[block]) // len(priors[k]))
        return owners

    def is_closed(k: int) -> bool:
        """Say whether moving a group's effects changes the priors of its own effects alone."""
        owners, noise = by_parameter(k), np.random.default_rng(0).normal(0, 0.01, len(theta))
        for is_moved in _halves(n_groups):
            for j, (old, new) in enumerate(zip(here, entries(theta + noise * is_moved[owners]))):
                if np.any((old != new) & ~is_moved[priors.get(j, -1)]):
                    return False
        return True

    while (open_ := next((k for k in priors if not is_closed(k)), None)) is not None:
        del priors[open_]
    owners = np.max([np.full(len(theta), -1), *map(by_parameter, priors)], axis=0)
    order = np.argsort(owners, kind="stable")[np.count_nonzero(owners < 0) :]
    counts = np.bincount(owners[order], minlength=n_groups)
    places = np.full((n_groups, counts.max()), -1)
    places[np.arange(counts.max()) < counts[:, None]] = order
    return OwnEffects(places, priors)


def _halves(n_groups: int) -> Iterator[np.ndarray]:
    """Mark the groups in which a bit is 0, then 1, for each bit. Position −1 is never marked."""
    for bit in range(int(n_groups).bit_length()):
        for value in (0, 1):
            yield np.append((np.arange(n_groups) >> bit) % 2 == value, False)


def _of_coefficients(split: Split, terms: list[Term], codes: np.ndarray) -> np.ndarray:
    """Return the one group whose rows read each coefficient, or why there is none."""
    size = split.base.n_coefficients
    low, high = np.full(size, len(codes)), np.full(size, -1)
    for term in split.terms:
        is_scored = any(term is own for own in terms)
        for places, groups in term.rows.sum(partial(_reads, term, codes if is_scored else None)):
            np.minimum.at(low, places, groups)
            np.maximum.at(high, places, groups)
    return np.where(low == len(codes), _UNREAD, np.where(low == high, low, _SHARED))


def _reads(term: Term, codes: np.ndarray | None, chunk: Chunk) -> list[tuple]:
    """Return pairs of a coefficient and a group that reads it: the first such, and the last."""
    batch, design, found = term.batch(chunk), term.design, []
    positions = term.numbers(np.asarray(chunk.positions))
    groups = np.full(len(positions), _SHARED) if codes is None else codes[positions]
    for _, column, place in design.dense:
        if len(some := groups[batch.columns[column] != 0]):
            found.append(([place, place], [some.min(), some.max()]))
    for (_, column), places in zip(design.indexed, batch.indices):
        is_read = batch.columns[column] != 0
        found.append((places[is_read], groups[is_read].astype(np.int32)))
    return found


def _gradient(split: Split, theta: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return that of base + weights · φ."""
    add_base(split.base.prior, theta, weights, result := np.full(len(theta), np.nan))
    return result


def _decoded(
    probe: Callable[[np.ndarray], np.ndarray], owners: np.ndarray, n_groups: int
) -> np.ndarray:
    """Return the one group on which each entry of ``probe`` depends. It takes marks of ``owners``."""
    plain = probe(np.zeros(len(owners), bool))
    reaches = [probe(half[owners.clip(-1)]) != plain for half in _halves(n_groups)]
    zeros, ones = np.array(reaches[::2]), np.array(reaches[1::2])
    numbers = np.where((zeros | ones).all(axis=0), 2 ** np.arange(len(ones)) @ ones, _UNREAD)
    return np.where((zeros & ones).any(axis=0), _SHARED, numbers)


def _of_parameters(
    split: Split, owners: np.ndarray, n_groups: int, theta: np.ndarray
) -> np.ndarray:
    """Carry the owners of the coefficients back to θ."""
    weights = np.random.default_rng(0).uniform(1e6, 2e6, len(owners))
    plain, shared = (_gradient(split, theta, weights * x) for x in (False, owners == _SHARED))
    found = _decoded(lambda marks: _gradient(split, theta, weights * marks), owners, n_groups)
    return np.where(shared != plain, _SHARED, found)


def _of_parents(split: Split, owners: np.ndarray, n_groups: int, theta: np.ndarray) -> np.ndarray:
    """Return the one group whose effects change the prior's gradient in each entry of θ."""
    noise = np.random.default_rng(0).normal(0, NUDGE, len(theta))
    none = np.zeros(split.base.n_coefficients)
    return _decoded(lambda marks: _gradient(split, theta + noise * marks, none), owners, n_groups)


def _refuse_discrete(split: Split, owners: np.ndarray, n_groups: int, theta: np.ndarray) -> None:
    """Left in, a group's own discrete effect would flatter its score, and no Pareto k shows that."""
    for name, (block, _, dtype) in split.parameters.blocks.items():
        if dtype.kind == "f":
            continue
        moved = with_entry(theta, block.start, abs(theta[block.start] - 1))
        readers = set(owners[np.not_equal(*split.coefficients(np.array([theta, moved])))])
        readers.discard(_UNREAD)
        is_in_prior = not readers and block.stop - block.start >= n_groups
        if is_in_prior or (len(readers) == 1 and _SHARED not in readers):
            raise ValueError(
                f"The discrete variable {name!r} has entries that belong to single groups, and only "
                "continuous effects can be integrated out. Sum it out in the model, as by logaddexp "
                "in a Potential with an entry for each group, and sample again."
            )
