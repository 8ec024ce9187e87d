"""Commit and flush on Hopper, as in `portable/commit.py`. A block of four warps takes a tile of a head's state.

The block with the first tile also moves the head's share of the convolution on, and appends to the ring.
"""

from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import column_index, kernel, row_index, unswizzled
from plait.core.portable.launch import follow_previous_kernel, padded, run
from plait.core.portable.numerics import exp
from plait.core.portable.views import View, at
from plait.delta.calls import CommitCall
from plait.delta.hopper.decode import early_blocks
from plait.delta.hopper.decode import why_not as why_not
from plait.delta.hopper.records import BY_CHANNEL, live_bits, load_records, shared_copy
from plait.delta.hopper.stages import D
from plait.delta.hopper.tiles import add_records, ask_for_tiles, for_records, prefetch_rows, store_tile, take_tile
from plait.delta.portable.commit import append_path, move_window, operands_of, room_of, sizes_of
from plait.delta.portable.paths import accepted_path, count_drafts
from plait.delta.portable.records import Cursors, Records, find_cursor
from plait.delta.portable.slots import find_slot, guess_slot

_BV = gl.constexpr(32)
_TILES = gl.constexpr(D.value // _BV.value)


@kernel
def fold_kernel(
    pool: View,
    slots: View | None,
    drafts: Records,
    paths: View | None,
    last: View | None,
    ring: Records,
    cursors: Cursors,
    x: View | None,
    windows: View | None,
    room: int,
    pool_size: int,
    pad_slot: int,
    early_blocks: int,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    WINDOW: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = pool.base.dtype.element_ty
    LAYOUT: gl.constexpr = for_records(4)
    first_row, heads_before = gl.program_id(0) % _TILES * _BV, gl.program_id(0) // _TILES
    request, head = heads_before // HEADS, heads_before % HEADS
    rows, channels = first_row + column_index(_BV, BY_CHANNEL), column_index(D, BY_CHANNEL)
    stage = gl.allocate_shared_memory(DTYPE, [1, _BV, D], unswizzled(2))
    if ring.block == 0 and gl.program_id(0) < early_blocks:  # with a ring, most commits leave the state alone
        guess, inside = guess_slot(slots, request, pool_size)
        prefetch_rows(pool, (guess, head, first_row), inside, _BV, False)
    follow_previous_kernel()

    slot, _, owned = find_slot(slots, request, pool_size, pad_slot)
    path = 0
    if last is not None:
        path = accepted_path(paths, last, request, room)
    cursor, owned, flush = find_cursor(cursors, request, slot, owned, count_drafts(path))
    if not (owned & ((path != 0) | (cursor > 0))):
        return

    choice, first = (request, slot, path), at(pool, (slot, head, first_row))
    if windows is not None and first_row == 0:
        share, places = head * WINDOW[2] + column_index(WINDOW[2], BY_CHANNEL), row_index(WINDOW[3], BY_CHANNEL)
        move_window(x, windows, windows, (slot,), choice, share, places, WINDOW)
    if ring.block and last is not None:
        if not flush:
            if first_row == 0:
                every_draft = row_index(drafts.block, BY_CHANNEL)
                append_path(drafts, ring, choice, head, cursor, every_draft, channels, (GROUP, D, D))
            return

    ask_for_tiles(stage, first, 0, 1)
    since = 0.0
    if drafts.block:
        updates, keys, since = load_records(drafts, (request, head, head // GROUP), path, rows, since)
        drafts_d, drafts_w = shared_copy(updates), shared_copy(keys)
    if ring.block:
        past_d, faded, since = load_records(ring, (slot, head, head // GROUP), live_bits(ring, cursor), rows, since)
        ring_d, ring_w = shared_copy(past_d), shared_copy(faded)
    reach = shared_copy(exp(since)).load(LAYOUT)

    state = take_tile(stage, first, 0, 1, LAYOUT) * reach
    if ring.block:
        state = add_records(state, ring_d, ring_w, live_bits(ring, cursor), 0)
    if drafts.block:
        state = add_records(state, drafts_d, drafts_w, path, 0)
    store_tile(first, 0, state)


def launch(call: CommitCall) -> None:
    run(
        fold_kernel,
        (call.requests * call.state.shape[1] * _TILES.value,),
        call.state.device,
        *operands_of(call, padded(room_of(call), 4)),
        early_blocks(call),
        **sizes_of(call),
        num_warps=4,
    )
