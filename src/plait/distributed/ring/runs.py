"""Runs of tokens, and which keys their queries see."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from plait.distributed.layouts import Piece
from plait.softmax.options import FAR

Scope = tuple[int, int]  # a sequence, and a chunk of it. No query sees a key outside its own


class Mask(NamedTuple):
    """A query at position p sees keys p - left to p + right. Causal is right = 0."""

    left: int = FAR
    right: int = FAR
    chunk: int = 0  # for none


class Run(NamedTuple):
    """Positions `start` up to `stop` of a sequence, which lie in some tensor from `row` on."""

    scope: Scope
    start: int
    stop: int
    row: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def rows(self) -> range:
        return range(self.row, self.row + self.size)

    def part(self, start: int, stop: int) -> "Run":
        return Run(self.scope, start, stop, self.row + start - self.start)


def runs_of(pieces: Iterable[Piece], mask: Mask) -> Iterator[Run]:
    """A rank's pieces, cut where a chunk ends."""
    row, chunk = 0, mask.chunk or FAR
    for sequence, start, stop in pieces:
        for index in range(start // chunk, (stop - 1) // chunk + 1):
            run = Run((sequence, index), max(start, index * chunk), min(stop, (index + 1) * chunk), row)
            row += run.size
            yield run


def by_scope(runs: Iterable[Run]) -> dict[Scope, list[Run]]:
    grouped: dict[Scope, list[Run]] = {}
    for run in runs:
        grouped.setdefault(run.scope, []).append(run)
    return grouped


def seen(queries: Run, keys: Run, mask: Mask) -> Run:
    """The part of `keys` that any of these queries sees. If there is none, its size is 0 or less."""
    return keys.part(max(keys.start, queries.start - mask.left), min(keys.stop, queries.stop + mask.right))
