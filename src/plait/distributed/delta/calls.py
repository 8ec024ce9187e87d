"""The arguments of the three steps that join the pieces of a sequence, as every backend gets them.

Their tables are int64 and contiguous, with a row for each `Step`, `Place` or `Span`. The host builds them, so they need
no bounds.
"""

from typing import NamedTuple

from torch import Tensor


class Place(NamedTuple):
    """Head h's entry is at `first + h * stride`."""

    first: int
    stride: int


class Step(NamedTuple):
    """A piece's map, in rows of `maps`, and where the state after it goes, in entries of `replies`."""

    added: int  # B
    transition: int  # M, which a sequence's first piece lacks
    map_stride: int  # between heads
    reply: int  # negative after a sequence's last piece
    reply_stride: int


class Span(NamedTuple):
    """Some tokens of a piece that continues its sequence."""

    row: int
    start: int
    length: int
    piece: int  # its entry in `slots`
    state: int  # and in `states`


class FoldCall(NamedTuple):
    maps: Tensor  # [rows, key_dim] in fp32
    replies: Tensor  # [entries, value_dim, key_dim] in fp32
    steps: Tensor  # sequence after sequence
    chains: Tensor  # [sequences + 1]: the boundaries of the sequences in `steps`
    finals: Tensor  # a Place for each rank that gets the final states. Sequence n's is n entries after it
    heads: int


class CorrectCall(NamedTuple):
    out: Tensor  # [batch, tokens, heads, value_dim]
    readouts: Tensor  # [batch, tokens, heads, key_dim], up to the last span
    states: Tensor  # [pieces that continue, heads, value_dim, key_dim] in fp32
    spans: Tensor
    slots: Tensor  # [pieces]: negative for padding, whose state may hold NaN


class StoreCall(NamedTuple):
    finals: Tensor  # [sequences with tokens, heads, value_dim, key_dim] in fp32
    pool: Tensor
    sequences: Tensor  # the number of each
    slots: Tensor | None  # [all sequences]
    pad_slot: int
