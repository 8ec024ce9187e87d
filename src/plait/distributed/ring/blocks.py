"""Cuts what some queries see of some keys into blocks that `attention` can mask, and groups those into calls.

`attention` aligns a mask to a block's bottom-right corner, and has one window for all requests. So blocks are cut to
put any edge of the mask through that corner. Then a few windows serve all blocks, wherever they lie in their sequences,
and none has the negative side that the Hopper kernels refuse.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations, product
from typing import NamedTuple

from plait.distributed.ring.runs import Mask, Run, by_scope, seen
from plait.softmax.options import FAR

Sides = tuple[int, int]  # a window, with FAR or more for an open side

_OPEN = FAR, FAR


class Block(NamedTuple):
    queries: range  # rows
    keys: range
    sides: Sides


def _cut(queries: Run, keys: Run, mask: Mask) -> Iterator[Block]:
    left, right, _ = mask
    keys = seen(queries, keys, mask)
    if keys.size <= 0:
        return
    queries = queries.part(max(queries.start, keys.start - right), min(queries.stop, keys.stop + left))
    if queries.start + right < keys.stop - 1:  # the first queries do not reach the last key
        corner = keys.stop - right
        yield Block(queries.part(queries.start, corner).rows, keys.rows, (min(left + right, FAR), 0))
        queries = queries.part(corner, queries.stop)
        keys = seen(queries, keys, mask)
    if queries.size and queries.stop - 1 - left > keys.start:  # the last queries have left the first key behind
        corner = queries.stop - left
        yield Block(queries.rows, keys.part(keys.start, corner).rows, (0, FAR))
        keys = keys.part(corner, keys.stop)
    if queries.size and keys.size:
        yield Block(queries.rows, keys.rows, _OPEN)


def _joined(blocks: Iterable[Block]) -> list[Block]:
    """Unmasked neighbours become one, so that zigzag's two parts of a sequence need no second call."""
    joined: list[Block] = []
    for block in blocks:
        while joined and joined[-1].sides == block.sides == _OPEN:
            queries, keys, _ = joined[-1]
            if queries == block.queries and keys.stop == block.keys.start:
                block = block._replace(keys=range(keys.start, block.keys.stop))
            elif keys == block.keys and queries.stop == block.queries.start:
                block = block._replace(queries=range(queries.start, block.queries.stop))
            else:
                break
            joined.pop()
        joined.append(block)
    return joined


def own_blocks(runs: Sequence[Run], mask: Mask) -> tuple[list[Block], list[Block]]:
    """Those of a rank's queries on its own keys: some that hold each query once, and the rest."""
    sides, scopes = (mask.left, mask.right), by_scope(runs).values()
    if sides in (_OPEN, (FAR, 0)):  # only the order of tokens matters, and not the gaps between runs
        wholes = [range(own[0].row, own[-1].rows.stop) for own in scopes]
        return [Block(rows, rows, sides) for rows in wholes], []
    rest = [block for own in scopes for pair in permutations(own, 2) for block in _cut(*pair, mask)]
    return [Block(run.rows, run.rows, sides) for run in runs], rest


def visiting_blocks(queries: Sequence[Run], keys: Sequence[Run], mask: Mask) -> list[Block]:
    """Those of a rank's queries on another's keys."""
    asking, blocks = by_scope(queries), []
    for scope, visitors in by_scope(keys).items():
        blocks += _joined(block for pair in product(asking.get(scope, ()), visitors) for block in _cut(*pair, mask))
    return blocks


def group_blocks(blocks: Iterable[Block]) -> list[list[Block]]:
    """Each group can be the requests of one packed call: they share a window, and their queries and keys ascend."""
    groups: list[list[Block]] = []
    for block in sorted(blocks, key=lambda block: (block.queries.start, block.keys.start)):
        for group in groups:
            queries, keys, sides = group[-1]
            if sides == block.sides and queries.stop <= block.queries.start and keys.stop <= block.keys.start:
                group.append(block)
                break
        else:
            groups.append([block])
    return groups
