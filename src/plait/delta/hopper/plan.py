"""Turns a batch into a table of pieces, on the device, and fills the output rows that no piece will compute.

A piece is a whole request or, of a request longer than two spans, one span. The table starts with an entry for each
multiple of the span below the token count, since at most one piece that is not its request's first starts between two
of them. Each request's first piece follows, the longest request first.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.portable.launch import follow_previous_kernel, kernel
from plait.core.portable.ragged import find_tile, rank_by_length, request_at, request_span, tiles_before
from plait.core.portable.views import View, store
from plait.delta.portable.slots import filler, resumes
from plait.delta.portable.states import SPACING, States, admit

FILL_TOKENS = tl.constexpr(64)


class Piece(NamedTuple):
    """An entry of the table. Of its slots and positions, -1 means none."""

    length: tl.tensor  # -1 in an entry that is not used
    request: tl.tensor
    row: tl.tensor
    start: tl.tensor
    number: tl.tensor  # within its request
    following: tl.tensor  # how many pieces of the request come after it
    carry: tl.tensor  # where the state of a split request's piece comes from
    first_slot: tl.tensor  # where the request's state comes from
    last_slot: tl.tensor  # where the state goes after this piece
    chunk_row: tl.tensor
    snapshot_at: tl.tensor  # in tokens from the piece's start


FIELDS = tl.constexpr(len(Piece._fields))


@triton.jit
def read_piece(table: tl.tensor, entry: tl.tensor) -> Piece:
    fields = table + entry.to(tl.int64) * FIELDS
    return Piece(
        tl.load(fields),
        tl.load(fields + 1),
        tl.load(fields + 2),
        tl.load(fields + 3),
        tl.load(fields + 4),
        tl.load(fields + 5),
        tl.load(fields + 6),
        tl.load(fields + 7),
        tl.load(fields + 8),
        tl.load(fields + 9),
        tl.load(fields + 10),
    )


@kernel
def plan_kernel(
    table: tl.tensor,
    out: View,
    cu_seqlens: View | None,
    states: States,
    requests: int,
    tokens: int,
    heads: int,
    span: int,
    later_pieces: int,
    pool_size: int,
    pad_slot: int,
    chunk_rows: int,
    V: tl.constexpr,
) -> None:
    program, entries = tl.program_id(0), later_pieces + requests
    follow_previous_kernel()

    position = 0  # within its request: of the multiple of the span, or of the rows to fill
    if program < later_pieces:
        request, position = request_at(cu_seqlens, (program + 1).to(tl.int64) * span, requests, tokens)
    elif program < entries:
        request = program - later_pieces
    else:
        request, _, _, _, _, _, position = find_tile(cu_seqlens, program - entries, requests, tokens, FILL_TOKENS, 1)
    row, start, length, valid = request_span(cu_seqlens, request, requests, tokens)
    if program < later_pieces:
        position -= start

    first_slot, last_slot, computed, harmless, snapshot_at, chunk_row = -1, -1, False, True, -1, 0
    if (request >= 0) & (request < requests):
        if states.every_chunk is not None:
            chunk_row = tiles_before(cu_seqlens, request, tokens, SPACING)
        slot, owned, computed, harmless, snapshot_at = admit(
            states, request, length, valid, chunk_row, pool_size, pad_slot, chunk_rows
        )
        first_slot = tl.where(owned & resumes(states.has_state, request), slot, -1).to(tl.int32)
        last_slot = tl.where(owned & (length > 0), slot, -1).to(tl.int32)

    if program >= entries:
        if (not computed) & (position < length):
            rows = position + tl.arange(0, FILL_TOKENS)[:, None]
            blank = tl.zeros([FILL_TOKENS, V], tl.float32) + filler(harmless)
            for head in range(heads):
                store(out, (row, start + rows, head, tl.arange(0, V)[None, :]), blank, rows < length)
        return

    entry, pieces, number = program, 1, tl.cdiv(position, span)
    if (later_pieces > 0) & (length - span > span):
        pieces = tl.cdiv(length, span)
    if program < later_pieces:
        computed &= (number > 0) & (number < pieces)
    else:
        entry = later_pieces + rank_by_length(cu_seqlens, request, requests, tokens)
    offset, last = number * span, number == pieces - 1
    size = tl.where(last, length - offset, span)
    second_entry = ((row * tokens.to(tl.int64) + start) // span).to(tl.int32)
    snapshot_at -= offset
    piece = Piece(
        length=tl.where(computed, size, -1),
        request=request,
        row=row,
        start=start + offset,
        number=number,
        following=pieces - 1 - number,
        carry=tl.where(pieces == 1, -1, tl.where(number == 0, 2 * second_entry + 1, 2 * entry)),
        first_slot=first_slot,
        last_slot=tl.where(last, last_slot, -1),
        chunk_row=chunk_row + offset // SPACING,
        snapshot_at=tl.where(last | (snapshot_at < size), snapshot_at, -1),
    )
    for field in tl.static_range(FIELDS):
        tl.store(table + entry.to(tl.int64) * FIELDS + field, piece[field])
