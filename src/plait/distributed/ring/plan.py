"""What one rank sends, receives and computes at each step. It is worked out on the host, once for all layers."""

import functools
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.distributed.layouts import Pieces
from plait.distributed.ring.blocks import Block, group_blocks, own_blocks, visiting_blocks
from plait.distributed.ring.route import cargoes, carried
from plait.distributed.ring.runs import Mask, Run, runs_of
from plait.distributed.sharding import Sharding, cached, ranges
from plait.softmax.options import FAR, Window


class Launch(NamedTuple):
    """One call of `attention`."""

    queries: slice
    keys: slice
    window: Window
    opens: bool  # whether it is the first for its queries
    lengths: dict[str, Any]  # the index tensors of a packed call. There are none if the slices are one block


class Step(NamedTuple):
    """Step s computes on the keys from s ranks before, and meanwhile passes them on and takes the next."""

    launches: list[Launch]
    sent: int  # tokens
    received: int


class Plan(NamedTuple):
    departing: slice | Tensor  # the rows of this rank's keys that it sends, in their order
    steps: list[Step]


class _Outline(NamedTuple):
    """A plan without its tensors."""

    departing: list[Run]
    opening: list[Block]
    blocks: list[list[Block]]  # each step's others
    sent: list[int]
    received: list[int]


def _tokens(runs: Iterable[Run]) -> int:
    return sum(run.size for run in runs)


@functools.lru_cache(16)  # a call without a Sharding has no other cache
def _outline(pieces: Pieces, rank: int, mask: Mask) -> _Outline:
    own, cargo = list(runs_of(pieces[rank], mask)), cargoes(pieces, mask)
    sources = [cargo[rank - step] for step in range(len(pieces))]
    arrivals = [carried(source, step) for step, source in enumerate(sources) if step]
    opening, rest = own_blocks(own, mask)
    return _Outline(
        departing=[parcel.keys for parcel in cargo[rank]],
        opening=opening,
        blocks=[rest, *(visiting_blocks(own, keys, mask) for keys in arrivals)],
        sent=[_tokens(carried(source, step + 1)) for step, source in enumerate(sources)],
        received=[*map(_tokens, arrivals), 0],
    )


def _lengths(blocks: Sequence[Block], device: torch.device) -> dict[str, Tensor]:
    """A request owns the rows up to the next block, and uses only its own block's."""
    lengths = {}
    for side, spans in (("q", [block.queries for block in blocks]), ("k", [block.keys for block in blocks])):
        bounds = [*(span.start for span in spans), spans[-1].stop]
        lengths[f"cu_seqlens_{side}"] = [bound - bounds[0] for bound in bounds]
        lengths[f"seqused_{side}"] = [len(span) for span in spans]
    return {name: torch.tensor(values, dtype=torch.int32, device=device) for name, values in lengths.items()}


def _launch(blocks: Sequence[Block], opens: bool, device: torch.device) -> Launch:
    first, last = blocks[0], blocks[-1]
    left, right = (None if side >= FAR else side for side in first.sides)
    rows = slice(first.queries.start, last.queries.stop), slice(first.keys.start, last.keys.stop)
    return Launch(*rows, (left, right), opens, _lengths(blocks, device) if len(blocks) > 1 else {})


def _rows(runs: Sequence[Run], device: torch.device) -> slice | Tensor:
    if all(before.rows.stop == after.row for before, after in pairwise(runs)):
        return slice(runs[0].row, runs[-1].rows.stop) if runs else slice(0, 0)
    return ranges([(run.row, run.rows.stop) for run in runs], device)


def plan_ring(sharding: Sharding, mask: Mask, packs: bool, device: torch.device) -> Plan:
    """`packs` is whether blocks can share a call, which they cannot in a dense batch of several rows."""

    def launches(blocks: Sequence[Block], opens: bool) -> list[Launch]:
        groups = group_blocks(blocks) if packs else [[block] for block in blocks]
        return [_launch(group, opens, device) for group in groups]

    def build() -> Plan:
        departing, opening, blocks, sent, received = _outline(sharding.pieces, sharding.rank, mask)
        work = [launches(own, opens=False) for own in blocks]
        work[0] = launches(opening, opens=True) + work[0]
        return Plan(_rows(departing, device), list(map(Step, work, sent, received)))

    return cached(sharding, ("ring", mask, packs, device), build)
