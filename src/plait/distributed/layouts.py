"""Which tokens each rank holds. These are pure functions of the lengths, so every rank works out the same."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

_SLACK = 32  # whole sequences may put a rank above the mean by one part in so many


class Piece(NamedTuple):
    """The tokens of a sequence from position `start` up to `stop`."""

    sequence: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


# For each rank, in the order of the whole batch. No piece is empty, and none continues the one before it.
Pieces = tuple[tuple[Piece, ...], ...]


def even_sizes(tokens: int, ranks: int) -> tuple[int, ...]:
    return tuple(tokens // ranks + (rank < tokens % ranks) for rank in range(ranks))


def contiguous(lengths: Sequence[int], sizes: Sequence[int]) -> Pieces:
    """Each rank takes the next `sizes[rank]` tokens of the packed batch."""
    held: list[list[Piece]] = [[] for _ in sizes]
    rank, room = 0, sizes[0]
    for sequence, length in enumerate(lengths):
        start = 0
        while start < length:
            while not room:
                rank, room = rank + 1, sizes[rank + 1]
            taken = min(room, length - start)
            held[rank].append(Piece(sequence, start, start + taken))
            start, room = start + taken, room - taken
    return tuple(map(tuple, held))


def _there_and_back(turn: int, ranks: int) -> int:
    return min(turn % (2 * ranks), (-1 - turn) % (2 * ranks))


def _deal_whole(lengths: Sequence[int], ranks: int) -> dict[int, int]:
    """The rank of each sequence that need not be cut: as many of the shortest as leave tokens and work balanced.

    Cutting costs a delta-rule layer a state map for each piece, and attention a trip round the ring.
    """
    all_tokens, all_work = sum(lengths), sum(length**2 for length in lengths)
    tokens, work = [0] * ranks, [0] * ranks
    dealt, balanced = [], 0
    for turn, sequence in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
        rank = _there_and_back(turn, ranks)
        dealt.append((sequence, rank))
        tokens[rank] += lengths[sequence]
        work[rank] += lengths[sequence] ** 2
        loads = (tokens, all_tokens), (work, all_work)
        if all(_SLACK * (max(load) * ranks - sum(load)) <= total for load, total in loads):
            balanced = len(dealt)
    return dict(dealt[:balanced])


def zigzag(lengths: Sequence[int], ranks: int) -> Pieces:
    """A long sequence is cut into 2 * ranks parts, and rank r takes the r-th from each end. Short ones stay whole."""
    held: list[list[Piece]] = [[] for _ in range(ranks)]
    whole, lucky = _deal_whole(lengths, ranks), 0
    for sequence, length in enumerate(lengths):
        if sequence in whole:
            held[whole[sequence]] += [Piece(sequence, 0, length)] if length else []
            continue
        # Spare tokens go to the ranks in turn, from one sequence to the next, so that they do not pile up.
        shares = even_sizes(length, ranks)
        shares = tuple(shares[(rank - lucky) % ranks] for rank in range(ranks))
        lucky = (lucky + length) % ranks
        sizes = [share // 2 for share in shares] + [share - share // 2 for share in reversed(shares)]
        for turn, (start, stop) in enumerate(pairwise(accumulate(sizes, initial=0))):
            own = held[_there_and_back(turn, ranks)]
            if own and (own[-1].sequence, own[-1].stop) == (sequence, start):
                start = own.pop().start
            own += [Piece(sequence, start, stop)] if start < stop else []
    return tuple(map(tuple, held))
