"""One token of the delta rule on Hopper, with the formulas of `portable/decode.py`. A block of four warps takes a head.

The state streams through shared memory in tiles, and is asked for before anything else. While it is on its way, a
thread takes one channel through the convolution, the gates and the ring. Then eight lanes take each row of a tile, so
that a row's sums cost three shuffles. Last, a thread takes one row through the norm.
"""

from typing import NamedTuple

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from plait.core.hopper.primitives import (
    for_columns,
    for_rows,
    kernel,
    unswizzled,
    widen,
)
from plait.core.portable.launch import follow_previous_kernel
from plait.core.portable.numerics import exp
from plait.core.portable.prefetch import prefetch
from plait.core.portable.views import View, at, load, store
from plait.delta.hopper.records import BY_CHANNEL, VECTOR, live_bits, load_records, piece, shared_vector
from plait.delta.hopper.stages import D
from plait.delta.hopper.tiles import (
    BV,
    LANES,
    PREFETCH,
    STAGES,
    add_records,
    ask_for_tile,
    by_row,
    prefetch_rows,
    store_tile,
)
from plait.delta.portable.gates import NORM_EPS, Gates, load_log_decay, step_size
from plait.delta.portable.layer import Convolution, OutputNorm, convolve_token, inverse_rms, keep_window, norm_gain
from plait.delta.portable.records import Cursors, Records, find_cursor, store_decays
from plait.delta.portable.slots import filler, find_slot


class Shared(NamedTuple):
    tiles: gl.shared_memory_descriptor  # [STAGES, BV, D] of the state
    query: gl.shared_memory_descriptor  # [D], before normalisation, as is the key
    key: gl.shared_memory_descriptor
    reach: gl.shared_memory_descriptor  # [D], the decay from the pool's state to the new one
    targets: gl.shared_memory_descriptor  # [rows]: v, less what the ring recalls
    updates: gl.shared_memory_descriptor  # [rows]
    answers: gl.shared_memory_descriptor  # [rows]: S (reach * q)


@kernel
def step_kernel(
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
    early_blocks: int,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    NORMALIZE: gl.constexpr,
    ROWS: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = pool.base.dtype.element_ty
    LAYOUT: gl.constexpr = by_row(DTYPE, LANES)
    MEMBERS: gl.constexpr = GROUP if conv.width else 1
    TILES: gl.constexpr = ROWS // BV
    AHEAD: gl.constexpr = min(STAGES, TILES * MEMBERS)
    first_row, unit_heads = gl.program_id(0) % (D // ROWS) * ROWS, gl.program_id(0) // (D // ROWS) * MEMBERS
    request, first_head = unit_heads // HEADS, unit_heads % HEADS
    key_head, channels, rows = first_head // GROUP, gl.arange(0, D, VECTOR), first_row + gl.arange(0, ROWS, VECTOR)
    shared = Shared(
        gl.allocate_shared_memory(DTYPE, [AHEAD, BV, D], unswizzled(2)),
        shared_vector(D),
        shared_vector(D),
        shared_vector(D),
        shared_vector(ROWS),
        shared_vector(ROWS),
        shared_vector(ROWS),
    )
    if ring.block:
        ring_d = gl.allocate_shared_memory(gl.float32, [ring.block, ROWS], unswizzled(2))
        ring_w = gl.allocate_shared_memory(gl.float32, [ring.block, D], unswizzled(2))
        key_shares, query_shares = shared_vector(ring.block), shared_vector(ring.block)
    if gl.program_id(0) < early_blocks:
        prefetch_rows(pool, slots, request, first_head, first_row, pool_size, ROWS * MEMBERS)
    follow_previous_kernel()

    slot, padding, owned = find_slot(slots, request, pool_size, pad_slot)
    query, key = load(q, (request, key_head, channels), None), load(k, (request, key_head, channels), None)
    cursor, ready, flush = find_cursor(cursors, request, slot, owned, 1)
    origin = (slot, first_head, first_row)
    if owned:
        for step in gl.static_range(AHEAD):
            ask_for_tile(shared.tiles, pool, origin, step, TILES, MEMBERS)
        if PREFETCH and TILES > AHEAD:
            prefetch(at(pool, (slot, first_head, AHEAD * BV)), (TILES - AHEAD) * BV * D * DTYPE.primitive_bitwidth // 8)
    if not ready:
        async_copy.wait_group(0)
        for member in range(MEMBERS):
            store(
                out, (request, first_head + member, rows), gl.zeros([ROWS], gl.float32, VECTOR) + filler(padding), None
            )
        return

    query, q_window = convolve_token(conv, 0, query, slot, key_head * D + channels, None)
    key, k_window = convolve_token(conv, 1, key, slot, key_head * D + channels, None)
    for member in range(MEMBERS):
        head = first_head + member
        value = load(v, (request, head, rows), None)
        value, v_window = convolve_token(conv, 2, value, slot, head * D + rows, None)
        g = load_log_decay(gates, (request,), head, True, channels, True)
        beta, since = step_size(gates, load(gates.beta, (request, head), None)), g
        if norm.z is not None:
            gain = norm_gain(norm, (request, head), rows, True, True)
        if ring.block:
            past_d, faded, since = load_records(ring, (slot, head, key_head), live_bits(ring, cursor), rows, g)
            ring_w.store(faded)
            if flush:
                ring_d.store(past_d)
        else:
            shared.targets.store(value)
        keep_window(conv, 2, v_window, slot, head * D + rows, None)
        shared.query.store(query)
        shared.key.store(key)
        shared.reach.store(gl.zeros([D], gl.float32, VECTOR) + exp(since))

        read_q, read_k = for_columns(shared.query, LAYOUT), for_columns(shared.key, LAYOUT)
        q_factor, k_factor = scale, 1.0
        if NORMALIZE:
            q_factor *= gl.rsqrt(gl.sum(gl.sum(read_q * read_q, 1), 0) + NORM_EPS)
            k_factor = gl.rsqrt(gl.sum(gl.sum(read_k * read_k, 1), 0) + NORM_EPS)
        overlap, answer = k_factor * gl.sum(gl.sum(read_q * read_k, 1), 0), 0.0
        if ring.block:
            weights = ring_w.load(LAYOUT)
            key_shares.store(gl.sum(weights * read_k, 1))
            query_shares.store(gl.sum(weights * read_q, 1))
            recalled = gl.sum(past_d * for_rows(key_shares, BY_CHANNEL), 0)
            answer = gl.sum(past_d * for_rows(query_shares, BY_CHANNEL), 0)
            shared.targets.store(value - k_factor * recalled)
        reach = for_columns(shared.reach, LAYOUT)
        read_q, read_k = read_q * reach, read_k * reach

        for tile in range(TILES):
            step = member * TILES + tile
            async_copy.wait_group(AHEAD - 1)
            state = widen(shared.tiles.index(step % AHEAD).load(LAYOUT))
            target = piece(shared.targets, BV, tile).load(gl.SliceLayout(1, LAYOUT))
            if AHEAD < TILES * MEMBERS:
                ask_for_tile(shared.tiles, pool, origin, step + AHEAD, TILES, MEMBERS)
            else:
                async_copy.commit_group()
            update = beta * (target - k_factor * gl.sum(state * read_k, 1))
            piece(shared.updates, BV, tile).store(update)
            piece(shared.answers, BV, tile).store(gl.sum(state * read_q, 1))
            if flush:
                state *= for_columns(shared.reach, LAYOUT)
                state += (k_factor * update)[:, None] * for_columns(shared.key, LAYOUT)
                if ring.block:
                    state = add_records(state, ring_d, ring_w, live_bits(ring, cursor), tile)
                store_tile(pool, origin, step, TILES, state)

        updates = shared.updates.load(VECTOR)
        answer = q_factor * (answer + shared.answers.load(VECTOR) + updates * overlap)
        if norm.z is not None:
            answer *= inverse_rms(norm, gl.sum(answer * answer, 0), D) * gain
        store(out, (request, head, rows), answer, None)
        if ring.block:
            store(ring.d, (slot, head, cursor, rows), updates, not flush)
            appends = (not flush) & (first_row == 0)
            store(ring.k, (slot, key_head, cursor, channels), key * k_factor, appends & (head % GROUP == 0))
            store_decays(ring, (slot, head, cursor), g, appends, channels, True)
    keep_window(conv, 0, q_window, slot, key_head * D + channels, None)
    keep_window(conv, 1, k_window, slot, key_head * D + channels, None)
