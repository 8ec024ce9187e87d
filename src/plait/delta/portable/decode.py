"""One token of the delta rule on a pool, with or without a replay ring. A program owns some rows of one head's state.

With a = exp(g), both reads use the old state, so neither waits for the update:

    d = beta (v - S (a * k))        o = S (a * q) + d (k . q)        S' = S * a + d k^T

With a ring, S is a checkpoint and the reads add the live records' share; the state is rebuilt only to be flushed.
The floor is the state's traffic: one read and one write, or with a ring one read and 1 / L of a write.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.portable.launch import ceil_div, follow_previous_kernel, kernel, padded, run
from plait.core.portable.numerics import exp, widen
from plait.core.portable.views import View, fetch, load, store, view, within
from plait.delta.calls import DecodeCall
from plait.delta.portable.gates import NORM_EPS, Gates, bounded, gates_of, log_decay, step_size
from plait.delta.portable.slots import filler, find_slot

_MAX_RING_ELEMENTS = 32768


class Ring(NamedTuple):
    d: View | None
    k: View | None
    g: View | None
    cursor: View | None
    flush: View | None
    length: tl.constexpr
    block: tl.constexpr


@triton.jit
def _load_g(g: View, index: tl.tuple, mask: tl.tensor, channels: tl.tensor, gates: Gates, K: tl.constexpr) -> tl.tensor:
    if gates.per_channel:
        return load(g, index + (channels,), mask & within(channels, K))
    else:
        return load(g, index, mask)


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
) -> None:
    TILES: tl.constexpr = (V + BV - 1) // BV
    tile, head = tl.program_id(0) % TILES, tl.program_id(0) // TILES % HEADS
    request, key_head = tl.program_id(0) // (TILES * HEADS), head // GROUP
    channels, rows = tl.arange(0, BK)[None, :], tile * BV + tl.arange(0, BV)[:, None]
    in_k = within(channels, K)
    in_v = rows < V if V % BV else tl.full([BV, 1], 1, tl.int1)
    follow_previous_kernel()

    slot, padding, owned = find_slot(slots, request, pool_size, pad_slot)
    query, key = load(q, (request, key_head, channels), in_k), load(k, (request, key_head, channels), in_k)
    value = load(v, (request, head, rows), in_v)
    g = _load_g(gates.g, (request, head), True, channels, gates, K)
    beta = load(gates.beta, (request, head), None)
    if ring is not None:
        cursor = fetch(ring.cursor, (request,), None)
        owned &= (cursor >= 0) & (cursor < ring.length)
    stored = fetch(pool, (slot, head, rows, channels), owned & in_v & in_k)

    g, beta = log_decay(gates, g, head, channels, in_k), step_size(gates, beta)
    if NORMALIZE:
        query *= tl.rsqrt(tl.sum(query * query, 1, keep_dims=True) + NORM_EPS)
        key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + NORM_EPS)

    reach, recalled, answer = exp(g), 0.0, 0.0
    if ring is not None:
        records = tl.arange(0, ring.block)[:, None]
        live = owned & (records < cursor)
        past_g = bounded(_load_g(ring.g, (slot, head, records), live, channels, gates, K))
        past_k = load(ring.k, (slot, key_head, records, channels), live & in_k)
        past_d = load(ring.d, (slot, head, tl.trans(records), rows), tl.trans(live) & in_v)
        since = tl.sum(past_g, 0, keep_dims=True)
        past_k *= exp(since - tl.cumsum(past_g, 0) + g)
        reach = exp(since + g)
        recalled = tl.sum(past_d * tl.sum(past_k * key, 1)[None, :], 1, keep_dims=True)
        answer = tl.sum(past_d * tl.sum(past_k * query, 1)[None, :], 1, keep_dims=True)

    state = widen(stored)
    recalled += tl.sum(state * (reach * key), 1, keep_dims=True)
    answer += tl.sum(state * (reach * query), 1, keep_dims=True)
    update = beta * (value - recalled)
    answer = scale * (answer + update * tl.sum(key * query, 1, keep_dims=True))

    if ring is None:
        store(pool, (slot, head, rows, channels), state * reach + update * key, owned & in_v & in_k)
    elif owned:
        flush = cursor == ring.length - 1
        if ring.flush is not None:
            flush |= fetch(ring.flush, (request,), None) != 0
        if flush:
            for record in range(cursor.to(tl.int32)):  # from L1; a matmul here would cost every step its registers
                state *= exp(_load_g(ring.g, (slot, head, record), True, channels, gates, K))
                record_k = load(ring.k, (slot, key_head, record, channels), in_k)
                state += load(ring.d, (slot, head, record, rows), in_v) * record_k
            store(pool, (slot, head, rows, channels), state * exp(g) + update * key, in_v & in_k)
        else:
            store(ring.d, (slot, head, cursor, rows), update, in_v)
            store(ring.k, (slot, key_head, cursor, channels), key, in_k & (tile == 0) & (head % GROUP == 0))
            if gates.per_channel:
                store(ring.g, (slot, head, cursor, channels), g, in_k & (tile == 0))
            else:
                store(ring.g, (slot, head, cursor), g, tile == 0)
    tl.debug_barrier()  # out may be v, which several warps read
    store(out, (request, head, rows), tl.where(owned, answer, filler(padding)), in_v)


class Tiles(NamedTuple):
    rows: int
    warps: int


def choose_tiles(call: DecodeCall) -> Tiles:
    rows = max(1, (8192 if call.ring_d is not None else 2048) // padded(call.k.shape[2], 16))
    return Tiles(min(rows, padded(call.v.shape[2])), 4 if call.ring_d is not None else 1)


def why_not(call: DecodeCall) -> str | None:
    records, key_dim = 1 if call.ring_d is None else call.ring_d.shape[2], call.k.shape[2]
    if padded(records) * padded(key_dim) > _MAX_RING_ELEMENTS:
        return f"{records} keys of size {key_dim} do not fit the kernel's {_MAX_RING_ELEMENTS} elements"
    return None


def _ring_of(call: DecodeCall) -> Ring | None:
    if call.ring_d is None:
        return None
    length = call.ring_d.shape[2]
    return Ring(
        view(call.ring_d),
        view(call.ring_k),
        view(call.ring_g),
        view(call.ring_cursor),
        view(call.ring_flush),
        tl.constexpr(length),
        tl.constexpr(padded(length)),
    )


def launch(call: DecodeCall) -> None:
    requests, heads, value_dim = call.v.shape
    _, key_heads, key_dim = call.k.shape
    tiles = choose_tiles(call)
    run(
        _decode_kernel,
        (requests * heads * ceil_div(value_dim, tiles.rows),),
        call.q.device,
        view(call.q),
        view(call.k),
        view(call.v),
        gates_of(call),
        view(call.out),
        view(call.state),
        view(call.slots),
        _ring_of(call),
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
        num_warps=tiles.warps,
        num_stages=1,
    )
