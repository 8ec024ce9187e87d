"""Adds a path of drafts to a slot: to its ring if they fit, and otherwise, with the ring's records, to its state.

A program takes one head of one request, and a share of its convolution's channels. Without drafts the kernel flushes a
ring, and for snapshots there is a program for each draft. The floor is one read and one write of each flushed state.
"""

import triton
import triton.language as tl

from plait.core.portable.launch import ceil_div, follow_previous_kernel, kernel, padded, run
from plait.core.portable.numerics import dot32, exp
from plait.core.portable.prefetch import dense_bytes, prefetch
from plait.core.portable.views import View, at, fetch, load, loose_view, pool_view, store, view, within
from plait.delta.calls import MAX_DRAFTS, CommitCall
from plait.delta.portable.paths import accepted_path, count_drafts, nth_draft
from plait.delta.portable.records import (
    Cursors,
    Records,
    cursors_of,
    drafts_of,
    faded_keys,
    find_cursor,
    load_decays,
    ring_of,
    store_decays,
    why_not_multiply,
)
from plait.delta.portable.slots import find_slot

# No later token corrects what is written beside a repeated key, so the products keep all the bits of fp32.
_PRECISION = tl.constexpr("ieee")
_TILE_ELEMENTS = 4096
_WARPS = 4


@triton.jit
def _move_window(
    x: View,
    source: View,
    target: View,
    index: tl.tuple,
    request: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    path: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    """This head's share of the channels, from source[slot] to target[index]."""
    CHANNELS: tl.constexpr = SIZES[0]
    HISTORY: tl.constexpr = SIZES[1]
    BC: tl.constexpr = SIZES[2]
    BH: tl.constexpr = SIZES[3]
    channels, places = head * BC + tl.arange(0, BC)[None, :], tl.arange(0, BH)[:, None]
    step, kept = count_drafts(path) - HISTORY + places, (places < HISTORY) & (channels < CHANNELS)
    old = load(source, (slot, channels, HISTORY + step), kept & (step < 0))
    new = tl.where(step < 0, old, load(x, (request, nth_draft(path, step), channels), kept & (step >= 0)))
    tl.debug_barrier()  # every thread has read the old window
    store(target, index + (channels, places), new, kept)


@triton.jit
def _append(
    drafts: Records,
    ring: Records,
    place: tl.tuple,
    request: tl.tensor,
    path: tl.tensor,
    cursor: tl.tensor,
    GROUP: tl.constexpr,
    V: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    slot, head, key_head, channels, in_k = place
    draft = tl.arange(0, drafts.block)[:, None]
    accepted, record = (path >> draft & 1) != 0, cursor + count_drafts(path & ((1 << draft) - 1))
    owns_key = accepted & in_k & (head % GROUP == 0)
    keys = load(drafts.k, (request, key_head, draft, channels), owns_key)
    g = load_decays(drafts, (request, head, draft), accepted, channels, in_k)
    for first in range(0, V, BV):
        rows = first + tl.arange(0, BV)[None, :]
        updates = load(drafts.d, (request, head, draft, rows), accepted & (rows < V))
        store(ring.d, (slot, head, record, rows), updates, accepted & (rows < V))
    store(ring.k, (slot, key_head, record, channels), keys, owns_key)
    store_decays(ring, (slot, head, record), g, accepted, channels, in_k)


@triton.jit
def _add_records(
    state: tl.tensor,
    records: Records,
    row: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    faded: tl.tensor,
) -> tl.tensor:
    updates = load(records.d, (row, head, tl.arange(0, records.block)[None, :], rows), wanted)
    return dot32(updates, faded, state, _PRECISION)


@kernel
def _commit_kernel(
    pool: View,
    slots: View | None,
    drafts: Records,
    paths: View | None,
    last: View | None,
    ring: Records,
    cursors: Cursors,
    x: View | None,
    windows: View | None,
    snapshots: View | None,
    window_snapshots: View | None,
    room: int,
    pool_size: int,
    pad_slot: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    WINDOW: tl.constexpr,
    DENSE_BYTES: tl.constexpr,
) -> None:
    request, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    if snapshots is not None:
        request, draft = request // room, request % room
    key_head, channels = head // GROUP, tl.arange(0, BK)[None, :]
    in_k = within(channels, K)
    follow_previous_kernel()

    slot, _, owned = find_slot(slots, request, pool_size, pad_slot)
    path = 0
    if snapshots is not None:
        path = fetch(paths, (request, draft), None)
    elif last is not None:
        path = accepted_path(paths, last, request, room)
    cursor, owned, flush = find_cursor(cursors, request, slot, owned, count_drafts(path))
    if snapshots is not None:
        owned &= path != 0
    if not (owned & ((path != 0) | (cursor > 0))):
        return

    place = (slot, head, key_head, channels, in_k)
    if last is None:
        flush = True
    prefetch(at(pool, (slot, head)), tl.where(flush, DENSE_BYTES, 0))
    if window_snapshots is not None:
        _move_window(x, windows, window_snapshots, (request, draft), request, slot, head, path, WINDOW)
    elif windows is not None:
        _move_window(x, windows, windows, (slot,), request, slot, head, path, WINDOW)
    if ring.block and last is not None:
        if not flush:
            _append(drafts, ring, place, request, path, cursor, GROUP, V, BK)
            return

    since = 0.0
    if drafts.block:
        accepted = (path >> tl.arange(0, drafts.block) & 1) != 0
        drafts_keys, since = faded_keys(drafts, (request, head, key_head, channels, in_k), accepted[:, None], since)
    if ring.block:
        live = tl.arange(0, ring.block) < cursor
        ring_keys, since = faded_keys(ring, place, live[:, None], since)
    reach = exp(since)
    for first in range(0, V, BV):
        rows = first + tl.arange(0, BV)[:, None]
        in_v = rows < V
        state = load(pool, (slot, head, rows, channels), in_v & in_k) * reach
        if ring.block:
            state = _add_records(state, ring, slot, head, rows, in_v & live[None, :], ring_keys)
        if drafts.block:
            state = _add_records(state, drafts, request, head, rows, in_v & accepted[None, :], drafts_keys)
        if snapshots is not None:
            store(snapshots, (request, draft, head, rows, channels), state, in_v & in_k)
        else:
            tl.debug_barrier()  # in a small tile several warps read the same element
            store(pool, (slot, head, rows, channels), state, in_v & in_k)


def why_not(call: CommitCall) -> str | None:
    return why_not_multiply(call)


def launch(call: CommitCall) -> None:
    _, heads, value_dim, key_dim = call.state.shape
    keys = call.ring_k if call.drafts_k is None else call.drafts_k
    room = 0 if call.drafts_paths is None else call.drafts_paths.shape[1]
    block_k = padded(key_dim, 16)
    windows = call.conv_state if call.conv_state is not None and call.conv_state.numel() else None
    _, channels, history = (0, 0, 0) if windows is None else windows.shape
    run(
        _commit_kernel,
        (call.requests * heads * (1 if call.snapshots is None else room),),
        call.state.device,
        pool_view(call.state),
        view(call.slots),
        drafts_of(call),
        loose_view(call.drafts_paths),
        view(call.last),
        ring_of(call, MAX_DRAFTS),
        cursors_of(call),
        None if windows is None else view(call.drafts_x),
        view(windows),
        view(call.snapshots),
        None if windows is None else view(call.conv_snapshots),
        room,
        call.state.shape[0],
        call.pad_slot,
        HEADS=heads,
        GROUP=1 if keys is None else heads // keys.shape[1],
        K=key_dim,
        V=value_dim,
        BK=block_k,
        BV=min(max(_TILE_ELEMENTS // block_k, 16), padded(value_dim, 16)),
        WINDOW=(channels, history, padded(ceil_div(channels, heads)), padded(history)),
        DENSE_BYTES=dense_bytes(call.state),
        num_warps=_WARPS,
        num_stages=1,
    )
