"""Sums within blocks of rows, such as the offers of one search or the visits of one person.

A block's total is written out as its first member plus its second, and so on. So a block is just a
wide row, and all that holds for rows holds for blocks.
"""

from collections.abc import Callable

import numpy as np
from pytensor.graph.basic import Variable
from scipy.sparse import csr_array

from pymc_tall.formula import expressions as ex
from pymc_tall.model.checks.refusals import PastLimit
from pymc_tall.model.rules.arithmetic import elementwise, ties_rows
from pymc_tall.model.rules.scalarize import Scalarizer
from pymc_tall.model.rules.sources import Pick

LONGEST_BLOCK = 256  # rows: the derivatives of a longer formula take too long to write out
_MOST_MEMBERS = 4 * LONGEST_BLOCK  # in all the sums of one formula
_PADDING = 0.4  # of the real rows; less would need many formulas, each with its own overhead
_HARMLESS = 20_000  # rows of padding cost less than another formula does
IN_CHUNKS = (
    "combines rows that may lie in different chunks of data= (put the rows in the model, in memory, "
    "or give each block one row of a wide table)"
)


class Uneven(Exception):
    """The blocks that a term's rows read differ too much in size for one formula."""

    def __init__(self, sizes: np.ndarray) -> None:
        self.sizes = sizes


class Shared(Exception):
    """Several of a term's rows read the total of one block, so they belong together."""

    def __init__(self, blocks: np.ndarray) -> None:
        self.blocks = blocks


def by_size(sizes: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
    """Divide ``positions`` into a few sets, each of which can be padded to its longest block."""
    own = sizes[positions]
    if len(own) * own.max(initial=0) - own.sum() <= max(_PADDING * own.sum(), _HARMLESS):
        return [positions] if len(own) else []
    lengths, counts = np.unique(own, return_counts=True)
    saved = counts.cumsum() * (lengths[-1] - lengths)  # by padding the shorter ones to less
    is_short = own <= lengths[saved.argmax()]
    return by_size(sizes, positions[is_short]) + by_size(sizes, positions[~is_short])


def block_totals(
    s: Scalarizer, var: Variable, members: csr_array, pick: Pick, read: Callable[[Pick], np.ndarray]
) -> np.ndarray:
    """Return the rows ``pick`` of ``members @ y``, where ``read`` gives rows of y."""
    if s.graph.is_remote(var):
        raise ties_rows(var, IN_CHUNKS)
    blocks = np.asarray(pick.positions)
    starts, sizes = members.indptr[blocks], np.diff(members.indptr)[blocks]
    if s.may_regroup and np.bincount(blocks).max() > 1:
        raise Shared(blocks)
    if sizes.max() > LONGEST_BLOCK or len(by_size(sizes, np.arange(len(sizes)))) > 1:
        raise Uneven(sizes)
    parts, all_rows = [], Pick.of(range(len(blocks)))
    for j in range(max(sizes.max(), 1)):
        # A shorter block reads its first member again, and masks it.
        at = np.where(j < sizes, starts + j, starts).clip(max=members.nnz - 1)
        s.members.add(member := Pick.of(members.indices[at].astype(np.int64)))
        if len(s.members) > _MOST_MEMBERS:
            raise PastLimit(f"one block reads over {_MOST_MEMBERS:,} rows through {var.owner.op}")
        entries = read(member)
        if (members.data[at] != 1).any():
            entries = entries * s.source(var, members.data[at], 0, all_rows).item()
        is_real = s.source(var, j < sizes, 0, all_rows).item()
        parts.append(elementwise(ex.switch, is_real, entries, ex.ZERO))
    return elementwise(lambda *entries: ex.total(entries), *parts)


def membership(blocks: np.ndarray, rows: np.ndarray, n_blocks: int) -> csr_array:
    """Return the matrix that has a 1 where a block has a row."""
    shape = n_blocks, rows.max() + 1
    return csr_array((np.ones(len(rows)), (blocks, rows)), shape=shape)
