"""One token of the delta rule on a pool, with or without a replay ring. A program owns some rows of one head's state.

With a = exp(g), both reads use the old state, so neither waits for the update:

    d = beta (v - S (a * k))        o = S (a * q) + d (k . q)        S' = S * a + d k^T

With a ring, S is a checkpoint and the reads add the live records' share; the state is rebuilt only to be flushed.
The floor is the state's traffic: one read and one write, or with a ring one read and 1 / L of a write.

The output norm needs all rows of a head in one program. With a convolution, a program also takes all the value heads of
its key head, so that no other program reads the window that it moves.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.backend import is_batch_invariant
from plait.core.portable.launch import ceil_div, describe, follow_previous_kernel, kernel, padded, run, static_padded
from plait.core.portable.numerics import exp, widen
from plait.core.portable.prefetch import dense_bytes, prefetch
from plait.core.portable.views import View, at, fetch, load, pool_view, store, view, within
from plait.delta.calls import DecodeCall, VerifyCall
from plait.delta.portable.gates import Gates, gates_of, load_log_decay, step_size, unit
from plait.delta.portable.layer import (
    Convolution,
    OutputNorm,
    convolution_of,
    convolve_token,
    inverse_rms,
    keep_window,
    norm_gain,
    norm_of,
    why_not_convolve,
)
from plait.delta.portable.order import SEARCH_WIDTH, goes_by_slot, guess_turn, take_turn
from plait.delta.portable.records import (
    Cursors,
    Records,
    cursors_of,
    faded_keys,
    find_cursor,
    load_decays,
    ring_length,
    ring_of,
    store_decays,
)
from plait.delta.portable.slots import filler, find_slot

_MAX_RING_ELEMENTS = 32768
# How much of the pool is prefetched while the kernel before ends, and how far ahead after that. From about twice as
# much on, L2 drops some of it before it is used.
_EARLY_BYTES, _AHEAD_BYTES = 4 << 20, 5 << 20


@triton.jit
def _below(rows: tl.tensor, end: tl.tensor, V: tl.constexpr, BV: tl.constexpr) -> tl.tensor:
    return rows < end if V % BV else tl.full([BV], 1, tl.int1)


@triton.jit
def _fetch_rows(
    pool: View,
    v: View,
    ring: Records,
    place: tl.tuple,
    request: tl.tensor,
    cursor: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
) -> tl.tuple:
    """(state, value, live updates) of some rows."""
    slot, head, _, channels, in_k = place
    past_d = 0
    if ring.block:
        records = tl.arange(0, ring.block)[:, None]
        past_d = fetch(ring.d, (slot, head, records, rows[None, :]), (records < cursor) & wanted[None, :])
    value = fetch(v, (request, head, rows), wanted)
    return fetch(pool, (slot, head, rows[:, None], channels), wanted[:, None] & in_k), value, past_d


@triton.jit
def _replayed(
    state: tl.tensor, ring: Records, place: tl.tuple, cursor: tl.tensor, rows: tl.tensor, in_v: tl.tensor
) -> tl.tensor:
    """One record at a time from L1, since a matmul here would cost every step its registers."""
    slot, head, key_head, channels, in_k = place
    for record in range(cursor):
        state *= exp(load_decays(ring, (slot, head, record), True, channels, in_k))
        record_k = load(ring.k, (slot, key_head, record, channels), in_k)
        state += load(ring.d, (slot, head, record, rows[:, None]), in_v[:, None]) * record_k
    return state


@triton.jit
def _prefetch_span(
    pool: View,
    slots: View | None,
    program: tl.tensor,
    wanted: tl.tensor,
    pool_size: tl.tensor,
    HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    SPAN: tl.constexpr,
    SPAN_BYTES: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    slot, inside = guess_turn(slots, program // (PARTS * HEADS), pool_size, BY_SLOT)
    first = at(pool, (slot, program // PARTS % HEADS, program % PARTS * SPAN))
    prefetch(first, tl.where(inside & wanted, SPAN_BYTES, 0), False)


@kernel
def _decode_kernel(
    q: View,
    k: View,
    v: View,
    gates: Gates,
    out: View,
    pool: View,
    slots: View | None,
    ring: Records,
    cursors: Cursors,
    conv: Convolution,
    norm: OutputNorm,
    scale: float,
    pool_size: int,
    pad_slot: int,
    requests: int,
    early: int,
    ahead_by: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    SPAN: tl.constexpr,
    ALL_ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    STAGES: tl.constexpr,
    SPAN_BYTES: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (V + SPAN - 1) // SPAN
    MEMBERS: tl.constexpr = GROUP if conv.width else 1
    part, unit_heads = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS * MEMBERS
    request, first_head = unit_heads // HEADS, unit_heads % HEADS
    # Four channels to a thread whatever the dtype, or a 16-bit state is shuffled into the vectors' layout and back.
    key_head, channels = first_head // GROUP, tl.max_contiguous(tl.arange(0, BK), 4)[None, :]
    in_k, start, end = within(channels, K), part * SPAN, tl.minimum(part * SPAN + SPAN, V)
    if SPAN_BYTES and tl.program_id(0) < early:
        _prefetch_span(pool, slots, tl.program_id(0), True, pool_size, HEADS, PARTS, SPAN, SPAN_BYTES, BY_SLOT)
    follow_previous_kernel()

    later, awaited = tl.program_id(0) + ahead_by, True
    if BY_SLOT:
        slot, owned, lanes = request, True, tl.arange(0, SEARCH_WIDTH)[None, :]
        turns = slot, later // (PARTS * HEADS)
        request, awaited, unserved, padding = take_turn(slots, turns, requests, pool_size, pad_slot, lanes)
        if unserved:
            blank = start + tl.arange(0, min(ALL_ROWS, static_padded(SPAN)))
            for member in range(MEMBERS):
                store(out, (slot, first_head + member, blank), filler(padding), blank < end)
        if request < 0:
            return
    else:
        slot, padding, owned = find_slot(slots, request, pool_size, pad_slot)
    cursor, owned, flush = find_cursor(cursors, request, slot, owned, 1)
    query, key = load(q, (request, key_head, channels), in_k), load(k, (request, key_head, channels), in_k)
    if conv.width:
        query, q_window = convolve_token(conv, 0, query, slot, key_head * K + channels, in_k & owned)
        key, k_window = convolve_token(conv, 1, key, slot, key_head * K + channels, in_k & owned)
        tl.debug_barrier()  # each warp reads the whole window
        keep_window(conv, 0, q_window, slot, key_head * K + channels, in_k & owned)
        keep_window(conv, 1, k_window, slot, key_head * K + channels, in_k & owned)

    for member in range(MEMBERS):
        head = first_head + member
        g = load_log_decay(gates, (request,), head, True, channels, in_k)
        beta = step_size(gates, load(gates.beta, (request, head), None))
        place, first_rows = (slot, head, key_head, channels, in_k), start + tl.arange(0, BV)
        if STAGES == 1:
            ahead = _fetch_rows(
                pool, v, ring, place, request, cursor, first_rows, owned & _below(first_rows, end, V, BV)
            )
        if SPAN_BYTES and later < tl.num_programs(0):
            _prefetch_span(pool, slots, later, awaited, pool_size, HEADS, PARTS, SPAN, SPAN_BYTES, BY_SLOT)
        unit_q, unit_k = unit(query, NORMALIZE), unit(key, NORMALIZE)
        overlap, since = tl.sum(unit_k * unit_q, 1), g
        if ring.block:
            faded, since = faded_keys(ring, place, owned & (tl.arange(0, ring.block)[:, None] < cursor), g)
            key_shares, query_shares = (
                tl.sum(faded * unit_k, 1, keep_dims=True),
                tl.sum(faded * unit_q, 1, keep_dims=True),
            )
            appends = owned & (not flush) & (part == 0)
            store(ring.k, (slot, key_head, cursor, channels), unit_k, in_k & appends & (head % GROUP == 0))
            store_decays(ring, (slot, head, cursor), g, appends, channels, in_k)
        reach = exp(since)
        if norm.z is not None:
            all_rows = tl.arange(0, ALL_ROWS).reshape([ALL_ROWS // BV, BV])
            outputs = tl.zeros(all_rows.shape, tl.float32)

        for first in tl.range(start, end, BV, num_stages=STAGES):
            rows = tl.multiple_of(first, BV) + tl.arange(0, BV)
            in_v = _below(rows, end, V, BV)
            if STAGES == 1:
                now = ahead
            else:
                now = _fetch_rows(pool, v, ring, place, request, cursor, rows, in_v & owned)
            state, past_d = widen(now[0]), now[2]
            value, v_window = convolve_token(conv, 2, widen(now[1]), slot, head * V + rows, in_v & owned)
            if SPAN > BV and STAGES == 1:
                more = owned & (first + BV < end) & _below(rows + BV, end, V, BV)
                ahead = _fetch_rows(pool, v, ring, place, request, cursor, rows + BV, more)
            recalled, answer = tl.sum(state * (reach * unit_k), 1), tl.sum(state * (reach * unit_q), 1)
            if ring.block:
                recalled += tl.sum(widen(past_d) * key_shares, 0)
                answer += tl.sum(widen(past_d) * query_shares, 0)
            update = beta * (value - recalled)
            if WARPS > 1:
                tl.debug_barrier()  # several warps may read an element of the state, the window or v, which may be out
            keep_window(conv, 2, v_window, slot, head * V + rows, in_v & owned)
            cells, in_state = (slot, head, rows[:, None], channels), owned & in_v[:, None] & in_k
            if ring.block == 0:
                store(pool, cells, state * reach + update[:, None] * unit_k, in_state)
            elif owned & flush:
                state = _replayed(state, ring, place, cursor, rows, in_v)
                store(pool, cells, state * exp(g) + update[:, None] * unit_k, in_state)
            else:
                store(ring.d, (slot, head, cursor, rows), update, owned & in_v)
            answer = scale * (answer + update * overlap)
            if norm.z is None:
                store(out, (request, head, rows), tl.where(owned, answer, filler(padding)), in_v)
            else:
                outputs = tl.where((all_rows == rows[None, :]) & in_v[None, :], answer[None, :], outputs)

        if norm.z is not None:
            gain = norm_gain(norm, (request, head), all_rows, all_rows < V, True)
            outputs *= inverse_rms(norm, tl.sum(outputs * outputs), V) * gain
            store(out, (request, head, all_rows), tl.where(owned, outputs, filler(padding)), all_rows < V)


class Tiles(NamedTuple):
    rows: int  # of the state, at a time
    span: int  # rows for each program
    warps: int
    stages: int  # with 1, the next rows wait in registers and not in shared memory


def choose_tiles(call: DecodeCall) -> Tiles:
    requests, heads, value_dim = call.v.shape
    block_k = padded(call.k.shape[2], 16)
    rows = min(max(1, 1024 // block_k), padded(value_dim))
    warps, ring_warps = min(ceil_div(block_k, 1024), 16), min(ceil_div(padded(ring_length(call)) * block_k, 2048), 16)
    if call.conv_state is not None or call.norm_z is not None:
        return Tiles(min(4 * rows, padded(value_dim)), value_dim, max(4, ring_warps, warps), 1)
    per_processor = requests * heads * ceil_div(value_dim, rows) / describe(call.q.device).processors
    if is_batch_invariant():  # each choice compiles its own sums, so every batch gets that of the largest
        per_processor = math.inf
    crowded = per_processor > 32  # more programs than can run at once
    if call.ring_d is not None:  # longer spans share the work on the ring
        return Tiles(rows, rows * (4 if crowded else 2), ring_warps, 1)
    if crowded and call.state.element_size() == 2:  # the gates would take longer than a 16-bit tile's bytes
        return Tiles(rows, 2 * rows, warps, 2)
    if per_processor <= 4:  # each scheduler has one warp at most, and only its latency counts
        rows = ceil_div(rows, 2)
    return Tiles(rows, rows, warps, 1)


def why_not(call: DecodeCall) -> str | None:
    records, key_dim = max(ring_length(call), 1), call.k.shape[2]
    if padded(records) * padded(key_dim) > _MAX_RING_ELEMENTS:
        return f"{records} keys of size {key_dim} do not fit the kernel's {_MAX_RING_ELEMENTS} elements"
    return why_not_convolve(call)


def operands_of(call: DecodeCall | VerifyCall, least_block: int = 1) -> tuple[object, ...]:
    """The arguments that every decode and verify kernel starts with."""
    tokens = view(call.q), view(call.k), view(call.v), gates_of(call), view(call.out)
    memory = pool_view(call.state), view(call.slots), ring_of(call, least_block), cursors_of(call)
    return *tokens, *memory, convolution_of(call), norm_of(call), call.scale, call.state.shape[0], call.pad_slot


def _prefetched_bytes(call: DecodeCall, tiles: Tiles) -> int:
    """A program's share of the state, or 0 if prefetching does not fit. It pays only for one fp32 tile to a program."""
    _, _, value_dim, key_dim = call.state.shape
    bare = call.ring_d is None and call.conv_state is None and call.state.element_size() == 4
    aligned = dense_bytes(call.state) and value_dim % tiles.span == 0 and key_dim % 4 == 0
    return 4 * tiles.span * key_dim if bare and aligned and tiles.span == tiles.rows else 0


def launch(call: DecodeCall) -> None:
    (requests, heads, value_dim), by_slot = call.v.shape, goes_by_slot(call)
    _, key_heads, key_dim = call.k.shape
    tiles = choose_tiles(call)
    span_bytes, turns = _prefetched_bytes(call, tiles), call.state.shape[0] if by_slot else requests
    run(
        _decode_kernel,
        (turns * (heads if call.conv_state is None else key_heads) * ceil_div(value_dim, tiles.span),),
        call.q.device,
        *operands_of(call),
        requests,
        _EARLY_BYTES // max(span_bytes, 1),
        _AHEAD_BYTES // max(span_bytes, 1),
        HEADS=heads,
        GROUP=heads // key_heads,
        K=key_dim,
        V=value_dim,
        NORMALIZE=call.normalize_qk,
        BK=padded(key_dim, 16),
        BV=tiles.rows,
        SPAN=tiles.span,
        ALL_ROWS=padded(value_dim),
        WARPS=tiles.warps,
        num_warps=tiles.warps,
        STAGES=tiles.stages,
        SPAN_BYTES=span_bytes,
        BY_SLOT=by_slot,
        num_stages=1,
    )
