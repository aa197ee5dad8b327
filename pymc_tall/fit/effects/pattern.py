"""Find which outputs of a function each of its many inputs moves, in few evaluations.

Inputs that share no output can be moved at once: they have one colour (Curtis, Powell & Reid 1974).
The pattern is first found for a few wide blocks of inputs, and then for ever narrower ones.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from pymc_tall._jit import jit
from pymc_tall.fit.probing import FEW_PROBES

MOST_COLOURS = 128  # each costs two evaluations, whenever the slopes are measured
_PARTS = 4  # of a block, at the next level: as cheap as halving, in half the levels
_FAINT, _STRONG = 1e-6, 0.1  # of an output's usual change: just above rounding, and a real part
_COVERED = 0.9  # of the outputs must be in a pattern
# (whether moves are balanced, the share of an output's usual change that counts, the repeats)
_ATTEMPTS = (False, _FAINT, 1), (True, _FAINT, 1), (True, _STRONG, FEW_PROBES)

Response = Callable[[np.ndarray], np.ndarray]  # a move of the inputs → the change in the outputs


def balanced(move: np.ndarray) -> np.ndarray:
    """Return a similar move that sums to 0. Then no output feels it through the inputs' mean."""
    up, down = move[move > 0].sum(), -move[move < 0].sum()
    if up and down:
        return move * np.where(move > 0, down / up, up / down) ** 0.5
    return move - move.mean()


def find_pattern(
    response: Response, count: int, must_balance: bool, rng: np.random.Generator
) -> tuple[sparse.coo_array, bool]:
    """Return the pattern as (outputs, inputs), and whether it holds only for ``balanced`` moves.

    An output that reads too many inputs is left out. If many do, only their strong inputs count.
    """
    for balances, share, repeats in _ATTEMPTS[must_balance:]:

        def change(
            chosen: np.ndarray, balances: bool = balances, repeats: int = repeats
        ) -> np.ndarray:
            moves = chosen * rng.uniform(0.5, 1, (repeats, count)) * signs(chosen, rng)
            return np.max([abs(response(balanced(x) if balances else x)) for x in moves], axis=0)

        usual = np.maximum(*(change(np.ones(count, bool)) for _ in range(2)))
        pattern = _refined(change, count, np.flatnonzero(usual), share * usual)
        if len(np.unique(pattern.row)) >= _COVERED * np.count_nonzero(usual):
            break
    return pattern, balances


def signs(chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return random signs, with as many of each among the chosen inputs."""
    found = np.zeros(len(chosen))
    found[chosen] = rng.permutation(np.arange(chosen.sum()) % 2 * 2 - 1)
    return found


def _refined(
    change: Response, count: int, outputs: np.ndarray, least: np.ndarray
) -> sparse.coo_array:
    width, inputs, blocks = 1, np.arange(count), np.zeros(len(outputs), int)
    while width < count:
        width *= _PARTS
    while width > 1 and len(outputs):
        colours, width = colouring(outputs, blocks, -(-count // width)), width // _PARTS
        probes, found = colours[inputs // width // _PARTS] * _PARTS + inputs // width % _PARTS, []
        for probe in np.unique(probes):
            some = np.flatnonzero(colours[blocks] == probe // _PARTS)
            some = some[change(probes == probe)[outputs[some]] > least[outputs[some]]]
            found.append((outputs[some], blocks[some] * _PARTS + probe % _PARTS))
        outputs, blocks = map(np.concatenate, zip(*found))
        kept = (np.bincount(outputs)[outputs] <= MOST_COLOURS) & (blocks * width < count)
        outputs, blocks = outputs[kept], blocks[kept]
    return sparse.coo_array((np.ones(len(outputs)), (outputs, blocks)), (len(least), count))


def colouring(outputs: np.ndarray, inputs: np.ndarray, count: int) -> np.ndarray:
    """Give each input a colour, so that no output reads two inputs of one colour."""
    if np.bincount(outputs).max(initial=0) <= 1:
        return np.zeros(count, int)
    shape = count, outputs.max() + 1
    readers = sparse.csr_array((np.ones(len(inputs)), (inputs, outputs)), shape)
    rivals = sparse.csr_array(readers @ readers.T)
    return _greedy(rivals.indptr.astype(np.int64), rivals.indices.astype(np.int64))


@jit
def _greedy(starts: np.ndarray, rivals: np.ndarray) -> np.ndarray:
    """Give each input in turn the first colour that none of its earlier rivals has."""
    colours, taken_for = np.full(len(starts) - 1, 0), np.full(len(starts), -1)
    for j in range(len(colours)):
        for p in range(starts[j], starts[j + 1]):
            if rivals[p] < j:
                taken_for[colours[rivals[p]]] = j
        while taken_for[colours[j]] == j:
            colours[j] += 1
    return colours
