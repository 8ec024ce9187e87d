"""The serial part of a prefill. A program carries some rows of one head's state through one request, in registers.

For each chunk, with the operands that `prepare` wrote:

    R^T = (V^T - S K^T) * beta        O^T = S Q^T + R^T scores^T        S' = S * decay + R^T writers

Working transposed keeps S and R on the left of every product, where tensor cores read registers. Only two of the four
products lie on the chain from one chunk to the next, and no state goes to memory unless it is asked for.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from plait.core.portable.descriptors import rows_of
from plait.core.portable.launch import follow_previous_kernel, kernel
from plait.core.portable.numerics import dot, narrow, widen
from plait.core.portable.ragged import first_tile, longest_first, request_span, tiles_before
from plait.core.portable.views import View, at, load, store, within
from plait.delta.portable.prepare import Prepared
from plait.delta.portable.slots import filler, resumes
from plait.delta.portable.states import SPACING, States, admit


@triton.jit
def _writers_of(
    x: View, first: tl.tuple, length: tl.tensor, PARTS: tl.constexpr, C: tl.constexpr, BK: tl.constexpr
) -> tl.tensor_descriptor | tl.tuple:
    if cuda_capability_geq(9, 0):
        return tl.make_tensor_descriptor(
            at(x, first), [PARTS, tl.maximum(length, 1), BK], [BK, x.strides[1], 1], [PARTS, C, BK]
        )
    else:  # without a copy engine, Triton does not prefetch a tile that is reshaped
        return at(x, first), x.strides[1], length


@triton.jit
def _load_writers(
    source: tl.tensor_descriptor | tl.tuple, offset: tl.tensor, PARTS: tl.constexpr, C: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """A chunk's writers with one part below the other, so that a single product adds them."""
    if cuda_capability_geq(9, 0):
        return source.load([0, offset, 0]).reshape(PARTS * C, BK)
    else:
        base, stride, length = source
        rows = tl.arange(0, PARTS * C)[:, None]
        token, columns = offset + rows % C, rows // C * BK + tl.arange(0, BK)[None, :]
        return tl.load(base + token.to(tl.int64) * stride + columns, token < length, other=0)


@kernel
def scan_kernel(
    v: View,
    out: View,
    cu_seqlens: View | None,
    prepared: Prepared,
    states: States,
    requests: int,
    tokens: int,
    pool_size: int,
    pad_slot: int,
    chunk_rows: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (V + BV - 1) // BV
    DTYPE: tl.constexpr = v.base.dtype.element_ty
    PARTS: tl.constexpr = 32 // DTYPE.primitive_bitwidth
    head, first_value = tl.program_id(0) // TILES % HEADS, tl.program_id(0) % TILES * BV
    values, channels = first_value + tl.arange(0, BV), tl.arange(0, BK)[None, :]
    in_v = values < V if V % BV else tl.full([BV], 1, tl.int1)
    cells, in_state = (head, values[:, None], channels), in_v[:, None] & within(channels, K)
    steps = tl.arange(0, C)
    follow_previous_kernel()

    request = longest_first(cu_seqlens, tl.program_id(0) // (TILES * HEADS), requests, tokens)
    row, start, length, valid = request_span(cu_seqlens, request, requests, tokens)
    first_row = 0 if states.every_chunk is None else tiles_before(cu_seqlens, request, tokens, SPACING)
    slot, owned, computed, harmless, snapshot_at = admit(
        states, request, length, valid, first_row, pool_size, pad_slot, chunk_rows
    )
    if not computed:
        blank = tl.zeros([C, BV], tl.float32) + filler(harmless)
        for offset in range(0, length, C):
            present = (offset + steps < length)[:, None] & in_v[None, :]
            store(out, (row, (start + offset + steps)[:, None], head, values[None, :]), blank, present)
        return

    if states.pool is None:
        state = tl.zeros([BV, BK], tl.float32)
    else:
        state = load(states.pool, (slot,) + cells, in_state & owned & resumes(states.has_state, request))
    tile = first_tile(cu_seqlens, request, start, tokens, C, 1)
    own_head, key_head = (row, start, head), (row, start, head // GROUP)
    queries, keys = rows_of(prepared.q, key_head, length, K, C, BK), rows_of(prepared.k, key_head, length, K, C, BK)
    all_scores = rows_of(prepared.scores, own_head, length, C, C, C)
    all_writers = _writers_of(prepared.writers, own_head, length, PARTS, C, BK)
    all_values, outputs = rows_of(v, own_head, length, V, C, BV), rows_of(out, own_head, length, V, C, BV)
    if states.every_chunk is not None:
        history = tl.make_tensor_descriptor(
            at(states.every_chunk, (first_row, head)),
            [tl.maximum(tl.cdiv(length, SPACING), 1), V, K],
            [states.every_chunk.strides[0], states.every_chunk.strides[2], 1],
            [1, BV, BK],
        )
    for chunk in tl.range(0, tl.cdiv(length, C), num_stages=STAGES):
        offset = chunk * C
        key, query, value = keys.load([offset, 0]), queries.load([offset, 0]), all_values.load([offset, first_value])
        scores, writers = all_scores.load([offset, 0]), _load_writers(all_writers, offset, PARTS, C, BK)
        q_factor = load(prepared.factors, (tile + chunk, head, 0, steps), None)
        k_factor = load(prepared.factors, (tile + chunk, head, 1, steps), None)
        beta = load(prepared.factors, (tile + chunk, head, 2, steps), None)
        decay = load(prepared.decay, (tile + chunk, head, tl.arange(0, BK)), None)
        if states.every_chunk is not None:
            if offset % SPACING == 0:
                history.store([offset // SPACING, first_value, 0], narrow(state, history.dtype)[None, :, :])
        if states.snapshots is not None:
            if offset == snapshot_at:
                store(states.snapshots, (request,) + cells, state, in_state)

        operand = narrow(state, DTYPE)
        recalled, answer = dot(operand, tl.trans(key), None), dot(operand, tl.trans(query), None)
        residual = narrow((widen(tl.trans(value)) - recalled * k_factor[None, :]) * beta[None, :], DTYPE)
        answer = dot(residual, tl.trans(scores), answer * q_factor[None, :])
        for_each_part = tl.broadcast_to(residual[:, None, :], [BV, PARTS, C]).reshape(BV, PARTS * C)
        state = dot(for_each_part, writers, state * decay[None, :])
        outputs.store([offset, first_value], tl.trans(narrow(answer, DTYPE)))

    if states.snapshots is not None:
        store(states.snapshots, (request,) + cells, state, in_state & (snapshot_at == length))
    if states.pool is not None and states.update:
        store(states.pool, (slot,) + cells, state, in_state & owned & (length > 0))
