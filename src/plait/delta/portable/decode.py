"""One token of the delta rule on a pool, with or without a replay ring. A program owns some rows of one head's state.

With a = exp(g), both reads use the old state, so neither waits for the update:

    d = beta (v - S (a * k))        o = S (a * q) + d (k . q)        S' = S * a + d k^T

With a ring, S is a checkpoint and the reads add the live records' share; the state is rebuilt only to be flushed.
The floor is the state's traffic: one read and one write, or with a ring one read and 1 / L of a write.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.backend import is_batch_invariant
from plait.core.portable.launch import ceil_div, describe, follow_previous_kernel, kernel, padded, run
from plait.core.portable.numerics import exp, widen
from plait.core.portable.views import View, fetch, load, pool_view, store, view, within
from plait.delta.calls import DecodeCall
from plait.delta.portable.gates import NORM_EPS, Gates, bounded, gates_of, log_decay, step_size
from plait.delta.portable.slots import filler, find_slot

_MAX_RING_ELEMENTS = 32768


class Ring(NamedTuple):
    d: View | None
    k: View | None
    g: View | None
    cursor: View | None
    length: tl.constexpr
    block: tl.constexpr


@triton.jit
def _load_g(g: View, index: tl.tuple, mask: tl.tensor, channels: tl.tensor, gates: Gates, K: tl.constexpr) -> tl.tensor:
    if gates.per_channel:
        return load(g, index + (channels,), mask & within(channels, K))
    else:
        return load(g, index, mask)


@triton.jit
def _below(rows: tl.tensor, end: tl.tensor, V: tl.constexpr, BV: tl.constexpr) -> tl.tensor:
    return rows < end if V % BV else tl.full([BV], 1, tl.int1)


@triton.jit
def _fetch_rows(
    pool: View, v: View, ring: Ring | None, place: tl.tuple, rows: tl.tensor, wanted: tl.tensor
) -> tl.tuple:
    """(state, value, live updates) of some rows."""
    request, slot, head, cursor, channels, in_k = place
    past_d = 0
    if ring is not None:
        records = tl.arange(0, ring.block)[:, None]
        past_d = fetch(ring.d, (slot, head, records, rows[None, :]), (records < cursor) & wanted[None, :])
    value = fetch(v, (request, head, rows), wanted)
    return fetch(pool, (slot, head, rows[:, None], channels), wanted[:, None] & in_k), value, past_d


@kernel
def _decode_kernel(
    q: View,
    k: View,
    v: View,
    gates: Gates,
    out: View,
    pool: View,
    slots: View | None,
    ring: Ring | None,
    forced_flush: View | None,  # Triton cannot test a tuple for None if it holds one
    scale: float,
    pool_size: int,
    pad_slot: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    SPAN: tl.constexpr,
    WARPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (V + SPAN - 1) // SPAN
    tile, head = tl.program_id(0) % TILES, tl.program_id(0) // TILES % HEADS
    request, key_head = tl.program_id(0) // (TILES * HEADS), head // GROUP
    # Four channels to a thread whatever the dtype, or a 16-bit state is shuffled into the vectors' layout and back.
    channels = tl.max_contiguous(tl.arange(0, BK), 4)[None, :]
    in_k, start, end = within(channels, K), tile * SPAN, tl.minimum(tile * SPAN + SPAN, V)
    follow_previous_kernel()

    slot, padding, owned = find_slot(slots, request, pool_size, pad_slot)
    cursor = 0
    if ring is not None:
        cursor = fetch(ring.cursor, (request,), None)
        owned &= (cursor >= 0) & (cursor < ring.length)
        flush = cursor == ring.length - 1
        if forced_flush is not None:
            flush |= fetch(forced_flush, (request,), None) != 0
    query, key = load(q, (request, key_head, channels), in_k), load(k, (request, key_head, channels), in_k)
    g = log_decay(gates, _load_g(gates.g, (request, head), True, channels, gates, K), head, channels, in_k)
    beta = step_size(gates, load(gates.beta, (request, head), None))
    place, rows = (request, slot, head, cursor, channels, in_k), start + tl.arange(0, BV)
    if STAGES == 1:
        ahead = _fetch_rows(pool, v, ring, place, rows, owned & _below(rows, end, V, BV))
    if NORMALIZE:
        query *= tl.rsqrt(tl.sum(query * query, 1, keep_dims=True) + NORM_EPS)
        key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + NORM_EPS)
    overlap, reach = tl.sum(key * query, 1), exp(g)

    if ring is not None:
        records = tl.arange(0, ring.block)[:, None]
        live = owned & (records < cursor)
        past_g = bounded(_load_g(ring.g, (slot, head, records), live, channels, gates, K))
        since = tl.sum(past_g, 0, keep_dims=True) + g
        faded = load(ring.k, (slot, key_head, records, channels), live & in_k) * exp(since - tl.cumsum(past_g, 0))
        key_shares, query_shares = tl.sum(faded * key, 1, keep_dims=True), tl.sum(faded * query, 1, keep_dims=True)
        reach = exp(since)
        appends = owned & (not flush) & (tile == 0)
        store(ring.k, (slot, key_head, cursor, channels), key, in_k & appends & (head % GROUP == 0))
        if gates.per_channel:
            store(ring.g, (slot, head, cursor, channels), g, in_k & appends)
        else:
            store(ring.g, (slot, head, cursor), g, appends)

    for first in tl.range(start, end, BV, num_stages=STAGES):
        rows = tl.multiple_of(first, BV) + tl.arange(0, BV)
        in_v = _below(rows, end, V, BV)
        if STAGES == 1:
            now = ahead
        else:
            now = _fetch_rows(pool, v, ring, place, rows, in_v & owned)
        state, value, past_d = widen(now[0]), widen(now[1]), now[2]
        if SPAN > BV and STAGES == 1:
            more = owned & (first + BV < end)
            ahead = _fetch_rows(pool, v, ring, place, rows + BV, more & _below(rows + BV, end, V, BV))
        recalled, answer = tl.sum(state * (reach * key), 1), tl.sum(state * (reach * query), 1)
        if ring is not None:
            recalled += tl.sum(widen(past_d) * key_shares, 0)
            answer += tl.sum(widen(past_d) * query_shares, 0)
        update = beta * (value - recalled)
        if WARPS > 1:
            tl.debug_barrier()  # several warps may read an element of the state, or of v, which may be out
        cells, in_state = (slot, head, rows[:, None], channels), owned & in_v[:, None] & in_k
        if ring is None:
            store(pool, cells, state * reach + update[:, None] * key, in_state)
        elif owned & flush:
            # From L1, since a matmul here would cost every step its registers.
            for record in range(tl.cast(cursor, tl.int32)):
                state *= exp(_load_g(ring.g, (slot, head, record), True, channels, gates, K))
                record_k = load(ring.k, (slot, key_head, record, channels), in_k)
                state += load(ring.d, (slot, head, record, rows[:, None]), in_v[:, None]) * record_k
            store(pool, cells, state * exp(g) + update[:, None] * key, in_state)
        else:
            store(ring.d, (slot, head, cursor, rows), update, owned & in_v)
        store(out, (request, head, rows), tl.where(owned, scale * (answer + update * overlap), filler(padding)), in_v)


class Tiles(NamedTuple):
    rows: int  # of the state, at a time
    span: int  # rows for each program
    warps: int
    stages: int  # with 1, the next rows wait in registers and not in shared memory


def choose_tiles(call: DecodeCall) -> Tiles:
    requests, heads, value_dim = call.v.shape
    block_k = padded(call.k.shape[2], 16)
    rows = min(max(1, 1024 // block_k), padded(value_dim))
    per_processor = requests * heads * ceil_div(value_dim, rows) / describe(call.q.device).processors
    if is_batch_invariant():  # each choice compiles its own sums, so every batch gets that of the largest
        per_processor = math.inf
    crowded = per_processor > 32  # more programs than can run at once
    if call.ring_d is not None:  # longer spans share the work on the ring
        warps = min(ceil_div(padded(call.ring_d.shape[2]) * block_k, 2048), 16)
        return Tiles(rows, rows * (4 if crowded else 2), warps, 1)
    warps = min(ceil_div(block_k, 1024), 16)
    if crowded and call.state.element_size() == 2:  # the gates would take longer than a 16-bit tile's bytes
        return Tiles(rows, 2 * rows, warps, 2)
    if per_processor <= 4:  # each scheduler has one warp at most, and only its latency counts
        rows = ceil_div(rows, 2)
    return Tiles(rows, rows, warps, 1)


def why_not(call: DecodeCall) -> str | None:
    records, key_dim = 1 if call.ring_d is None else call.ring_d.shape[2], call.k.shape[2]
    if padded(records) * padded(key_dim) > _MAX_RING_ELEMENTS:
        return f"{records} keys of size {key_dim} do not fit the kernel's {_MAX_RING_ELEMENTS} elements"
    return None


def _ring_of(call: DecodeCall) -> Ring | None:
    if call.ring_d is None or call.ring_k is None or call.ring_g is None:
        return None
    length = call.ring_d.shape[2]
    return Ring(
        pool_view(call.ring_d),
        pool_view(call.ring_k),
        pool_view(call.ring_g),
        view(call.ring_cursor),
        tl.constexpr(length),
        tl.constexpr(padded(length)),
    )


def launch(call: DecodeCall) -> None:
    requests, heads, value_dim = call.v.shape
    _, key_heads, key_dim = call.k.shape
    tiles = choose_tiles(call)
    run(
        _decode_kernel,
        (requests * heads * ceil_div(value_dim, tiles.span),),
        call.q.device,
        view(call.q),
        view(call.k),
        view(call.v),
        gates_of(call),
        view(call.out),
        pool_view(call.state),
        view(call.slots),
        _ring_of(call),
        view(call.ring_flush),
        call.scale,
        call.state.shape[0],
        call.pad_slot,
        HEADS=heads,
        GROUP=heads // key_heads,
        K=key_dim,
        V=value_dim,
        NORMALIZE=call.normalize_qk,
        BK=padded(key_dim, 16),
        BV=tiles.rows,
        SPAN=tiles.span,
        WARPS=tiles.warps,
        num_warps=tiles.warps,
        STAGES=tiles.stages,
        num_stages=1,
    )
