"""Moves a ring's cursors. A thread takes one request."""

import triton.language as tl

from plait.core.portable.launch import ceil_div, follow_previous_kernel, kernel, run
from plait.core.portable.views import View, at, loose_view, view
from plait.delta.calls import CursorCall
from plait.delta.portable.paths import accepted_path, count_drafts
from plait.delta.portable.records import Cursors, cursor_index, cursors_of, find_cursor
from plait.delta.portable.slots import find_slot

_BLOCK = 128


@kernel
def _cursors_kernel(
    cursors: Cursors,
    slots: View,
    paths: View | None,
    last: View | None,
    requests: int,
    room: int,
    pool_size: int,
    pad_slot: int,
    RESET: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    request = tl.minimum(place, requests - 1)
    follow_previous_kernel()

    slot, _, owned = find_slot(slots, request, pool_size, pad_slot)
    moved = tl.zeros([BLOCK], tl.int32)
    if not RESET:
        steps = 1
        if last is not None:
            steps = count_drafts(accepted_path(paths, last, request, room))
        cursor, owned, flush = find_cursor(cursors, request, slot, owned, steps)
        moved = tl.where(flush, 0, cursor + steps)
    tl.store(at(cursors.position, cursor_index(cursors, request, slot)), moved, owned & (place < requests))


def launch(call: CursorCall) -> None:
    run(
        _cursors_kernel,
        (ceil_div(call.requests, _BLOCK),),
        call.ring_cursor.device,
        cursors_of(call),
        view(call.slots),
        loose_view(call.drafts_paths),
        view(call.last),
        call.requests,
        0 if call.drafts_paths is None else call.drafts_paths.shape[1],
        call.pool_size,
        call.pad_slot,
        RESET=call.reset,
        BLOCK=_BLOCK,
        num_warps=2,
    )
