"""Turns a batch into tables of runs, on the device, and fills the output rows that no run will compute.

A run takes one piece of tokens from one state to the next. Most requests are one piece. A long one is cut after the
first span and then after each span, and `join` describes the two runs of each later piece, which start before its
state is known.

Beyond the first span, at most one later piece starts within each span of the batch's tokens, which gives each a number
without a prefix sum. The table has two entries for each number, and then each request's first piece, longest first.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.portable.launch import follow_previous_kernel, kernel
from plait.core.portable.ragged import find_tile, rank_by_length, request_at, request_span, tiles_before
from plait.core.portable.views import View, store
from plait.delta.hopper.split import gains_from_halves
from plait.delta.portable.slots import filler, resumes
from plait.delta.portable.states import SPACING, States, admit

FILL_TOKENS = tl.constexpr(64)
# A later piece has three carries: the state before it, and the results of its two runs.
CARRIES = tl.constexpr(3)
START, FROM_ZERO, TRANSITION = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Run(NamedTuple):
    """An entry of a table. Of its slots, carries and positions, a negative one means none."""

    length: tl.tensor  # negative in an entry that is not used
    request: tl.tensor
    row: tl.tensor
    start: tl.tensor
    written: tl.tensor  # how many rows of output
    first_slot: tl.tensor
    first_carry: tl.tensor
    last_slot: tl.tensor
    last_carry: tl.tensor
    chunk_row: tl.tensor
    snapshot_at: tl.tensor  # in tokens from `start`
    halved: tl.tensor  # whether to use a second block, if it has one
    # Only for `join`, in the entry that starts a later piece from zero:
    joined: tl.tensor  # in a request's second piece, how many pieces have two runs; otherwise at most 0
    final_slot: tl.tensor
    progress: tl.tensor  # how many programs have stored their rows of the state before the piece


FIELDS = tl.constexpr(len(Run._fields))


@triton.jit
def read_run(table: tl.tensor, entry: tl.tensor) -> Run:
    fields = table + entry.to(tl.int64) * FIELDS
    return Run(*[tl.load(fields + field) for field in (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14)])


@triton.jit
def _write_run(table: tl.tensor, entry: tl.tensor, run: Run) -> None:
    for field in tl.static_range(FIELDS):
        tl.store(table + entry.to(tl.int64) * FIELDS + field, run[field])


@kernel
def plan_kernel(
    table: tl.tensor,
    reruns: tl.tensor | None,
    out: View,
    cu_seqlens: View | None,
    states: States,
    requests: int,
    tokens: int,
    heads: int,
    first_span: int,
    span: int,
    longest_whole: int,
    later_pieces: int,
    share: int,
    pool_size: int,
    pad_slot: int,
    chunk_rows: int,
    V: tl.constexpr,
) -> None:
    """With `reruns`, each later piece gets a third run there, which gives all its results from its true state.

    `share` is how many processors each head has, or 0 if no run may be halved by itself.
    """
    program, pieces = tl.program_id(0), later_pieces + requests
    follow_previous_kernel()

    position = 0  # within its request: of the token that gives the piece its number, or of the rows to fill
    if program < later_pieces:
        request, position = request_at(cu_seqlens, first_span + program.to(tl.int64) * span, requests, tokens)
    elif program < pieces:
        request = program - later_pieces
    else:
        request, _, _, _, _, _, position = find_tile(cu_seqlens, program - pieces, requests, tokens, FILL_TOKENS, 1)
    row, start, length, valid = request_span(cu_seqlens, request, requests, tokens)

    first_slot, last_slot, computed, harmless, snapshot_at, chunk_row = -1, -1, False, True, -1, 0
    if (request >= 0) & (request < requests):
        if states.every_chunk is not None:
            chunk_row = tiles_before(cu_seqlens, request, tokens, SPACING)
        slot, owned, computed, harmless, snapshot_at = admit(
            states, request, length, valid, chunk_row, pool_size, pad_slot, chunk_rows
        )
        first_slot = tl.where(owned & resumes(states.has_state, request), slot, -1).to(tl.int32)
        last_slot = tl.where(owned & (length > 0), slot, -1).to(tl.int32)
    is_split = length > longest_whole

    if program >= pieces:
        if (not computed) & (position < length):
            rows = position + tl.arange(0, FILL_TOKENS)[:, None]
            blank = tl.zeros([FILL_TOKENS, V], tl.float32) + filler(harmless)
            for head in range(heads):
                store(out, (row, start + rows, head, tl.arange(0, V)[None, :]), blank, rows < length)
    elif program >= later_pieces:
        size = tl.where(computed, tl.where(is_split, first_span, length), -1)
        second = ((tl.cast(row, tl.int64) * tokens + start) // span).to(tl.int32)
        carry, last_slot = tl.where(is_split, second * CARRIES + START, -1), tl.where(is_split, -1, last_slot)
        snapshot_at = tl.where(is_split & (snapshot_at >= first_span), -1, snapshot_at)
        rank, halved = rank_by_length(cu_seqlens, request, requests, tokens), 0
        if (rank < share // 2) & ((not is_split) | (first_span > span)):  # otherwise its pieces leave no processor over
            halved = gains_from_halves(cu_seqlens, size, rank, requests, tokens, share).to(tl.int32)
        run = Run(
            size, request, row, start, size, first_slot, -1, last_slot, carry, chunk_row, snapshot_at, halved, 0, -1, 0
        )
        _write_run(table, 2 * later_pieces + rank, run)
    else:
        beyond = position - start - first_span
        offset = first_span + tl.cdiv(beyond, span) * span
        used = computed & is_split & (beyond > -span) & (offset < length)
        size, last = tl.where(used, tl.minimum(length - offset, span), -1), length - offset <= span
        joined = tl.where(offset == first_span, tl.cdiv(length - first_span, span), 0)
        start, carry, written = start + offset, program * CARRIES, size
        if reruns is not None:
            snapshot_at = tl.where(last | (snapshot_at < offset + span), snapshot_at - offset, -1)
            chunk_row, last_slot = chunk_row + offset // SPACING, tl.where(last, last_slot, -1)
            run = Run(
                size, request, row, start, size, -1, carry + START, last_slot, -1, chunk_row, snapshot_at, 0, 0, -1, 0
            )
            _write_run(reruns, program, run)
            size, written, joined, last_slot = tl.where(last, -1, size), 0, joined - 1, -1
        for part in tl.static_range(2):
            run = Run(size, request, row, start, written, -1, -1, -1, carry + 1 + part, -1, -1, 0, joined, last_slot, 0)
            _write_run(table, 2 * program + part, run)
