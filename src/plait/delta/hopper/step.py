"""One token of the delta rule on Hopper, with the formulas of `portable/decode.py`. A block of four warps takes a head.

The state streams through shared memory in tiles, and is asked for before anything else. While it is on its way, a
thread takes one channel through the convolution, the gates and the ring. Then eight lanes take each row of a tile, so
that a row's sums cost three shuffles. Last, a thread takes one row through the norm.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from plait.core.hopper.primitives import (
    column_index,
    for_columns,
    kernel,
    row_index,
    unswizzled,
)
from plait.core.portable.launch import follow_previous_kernel
from plait.core.portable.numerics import exp
from plait.core.portable.views import View, at, load, store
from plait.delta.hopper.records import live_bits, load_records, piece, shared_copy
from plait.delta.hopper.stages import D
from plait.delta.hopper.tiles import (
    LANES,
    add_records,
    ask_for_first_tiles,
    by_row,
    prefetch_rows,
    store_tile,
    take_tile,
)
from plait.delta.portable.gates import NORM_EPS, Gates, load_log_decay, step_size
from plait.delta.portable.layer import Convolution, OutputNorm, convolve_token, inverse_rms, keep_window, norm_gain
from plait.delta.portable.records import Cursors, Records, find_cursor, store_decays
from plait.delta.portable.slots import filler, find_slot


@gluon.jit
def _total(x: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(x, 1), 0)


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
    AT_ONCE: gl.constexpr,
    BV: gl.constexpr,
    STAGES: gl.constexpr,
    EARLY_ROWS: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = pool.base.dtype.element_ty
    BY_ROW: gl.constexpr = by_row(DTYPE, LANES, gl.num_warps())
    BY_HEAD: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps() // 4, 4], [1, 0])
    MEMBERS: gl.constexpr = GROUP if conv.width else 1
    TILES: gl.constexpr = ROWS // BV  # of one head
    first_row, unit_heads = gl.program_id(0) % (D // ROWS) * ROWS, gl.program_id(0) // (D // ROWS) * MEMBERS
    request, first_head = unit_heads // HEADS, unit_heads % HEADS
    key_head, channels, rows = first_head // GROUP, column_index(D, BY_HEAD), first_row + column_index(ROWS, BY_HEAD)
    stages = gl.allocate_shared_memory(DTYPE, [min(STAGES, MEMBERS * TILES), BV, D], unswizzled(2))
    updates = gl.allocate_shared_memory(gl.float32, [AT_ONCE, ROWS], unswizzled(2))
    answers = gl.allocate_shared_memory(gl.float32, [AT_ONCE, ROWS], unswizzled(2))
    if gl.program_id(0) < early_blocks:
        prefetch_rows(pool, slots, request, first_head, first_row, pool_size, min(EARLY_ROWS, ROWS * MEMBERS))
    follow_previous_kernel()

    slot, padding, owned = find_slot(slots, request, pool_size, pad_slot)
    query, key = load(q, (request, key_head, channels), None), load(k, (request, key_head, channels), None)
    cursor, ready, flush = find_cursor(cursors, request, slot, owned, 1)
    first = at(pool, (slot, first_head, first_row))
    if owned:
        ask_for_first_tiles(stages, first, MEMBERS * TILES)
    if not ready:
        async_copy.wait_group(0)
        for member in range(MEMBERS):
            store(
                out,
                (request, first_head + member, rows),
                gl.zeros([1, ROWS], gl.float32, BY_HEAD) + filler(padding),
                None,
            )
        return

    query, q_window = convolve_token(conv, 0, query, slot, key_head * D + channels, None)
    key, k_window = convolve_token(conv, 1, key, slot, key_head * D + channels, None)
    for done in range(0, MEMBERS, AT_ONCE):
        head = first_head + done
        if AT_ONCE > 1:
            head += row_index(AT_ONCE, BY_HEAD)
        value, v_window = convolve_token(conv, 2, load(v, (request, head, rows), None), slot, head * D + rows, None)
        g = load_log_decay(gates, (request,), head, True, channels, True)
        beta, since = step_size(gates, load(gates.beta, (request, head), None)), g
        if norm.z is not None:
            gain = norm_gain(norm, (request, head), rows, True, True)
        per_head = gl.zeros([AT_ONCE, 1], gl.float32, BY_HEAD)
        if ring.block:
            past_d, faded, since = load_records(ring, (slot, head, key_head), live_bits(ring, cursor), rows, g)
            ring_d, ring_w = gl.allocate_shared_memory(gl.float32, past_d.shape, unswizzled(2)), shared_copy(faded)
            if flush:
                ring_d.store(past_d)
        else:
            targets = shared_copy(value)
        all_q, all_k, betas, reaches = (
            shared_copy(query),
            shared_copy(key),
            shared_copy(per_head + beta),
            shared_copy(per_head + exp(since)),
        )

        own_q, own_k, q_factor, k_factor = all_q.load(BY_ROW), all_k.load(BY_ROW), scale, 1.0
        if NORMALIZE:
            q_factor *= gl.rsqrt(_total(own_q * own_q) + NORM_EPS)
            k_factor = gl.rsqrt(_total(own_k * own_k) + NORM_EPS)
        overlap, answer = k_factor * _total(own_q * own_k), 0.0
        # Every warp has read the windows by now, as it has written to shared memory since.
        keep_window(conv, 0, q_window, slot, key_head * D + channels, done == 0)
        keep_window(conv, 1, k_window, slot, key_head * D + channels, done == 0)
        keep_window(conv, 2, v_window, slot, head * D + rows, None)
        if ring.block:
            weights = ring_w.load(BY_ROW)
            key_shares, query_shares = (
                shared_copy(gl.sum(weights * own_k, 1)[:, None]),
                shared_copy(gl.sum(weights * own_q, 1)[:, None]),
            )
            answer = gl.sum(past_d * query_shares.load(BY_HEAD), 0)[None, :]
            targets = shared_copy(value - k_factor * gl.sum(past_d * key_shares.load(BY_HEAD), 0)[None, :])

        for tile in range(AT_ONCE * TILES):
            state = take_tile(stages, first, done * TILES + tile, MEMBERS * TILES)
            state *= for_columns(piece(reaches, reaches.shape[1], tile // TILES), BY_ROW)
            missed = piece(targets, BV, tile).load(gl.SliceLayout(1, BY_ROW)) - k_factor * gl.sum(state * own_k, 1)
            update = missed * piece(betas, 1, tile // TILES).load(gl.SliceLayout(1, BY_ROW))
            piece(updates, BV, tile).store(update)
            piece(answers, BV, tile).store(gl.sum(state * own_q, 1))
            if flush:
                state += (k_factor * update)[:, None] * own_k
                if ring.block:
                    state = add_records(state, ring_d, ring_w, live_bits(ring, cursor), tile)
                store_tile(first, done * TILES + tile, state)

        new_d = updates.load(BY_HEAD)
        answer = q_factor * (answer + answers.load(BY_HEAD) + new_d * overlap)
        if norm.z is not None:
            answer *= inverse_rms(norm, gl.sum(answer * answer, 1)[:, None], D) * gain
        store(out, (request, head, rows), answer, None)
        if ring.block:
            store(ring.d, (slot, head, cursor, rows), new_d, not flush)
            appends = (not flush) & (first_row == 0)
            store(ring.k, (slot, key_head, cursor, channels), key * k_factor, appends & (head % GROUP == 0))
            store_decays(ring, (slot, head, cursor), g, appends, channels, True)
