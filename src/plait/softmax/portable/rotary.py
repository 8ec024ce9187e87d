"""Rotary embedding of q and k in one launch: (a, b) becomes (a cos - b sin, a sin + b cos), in fp32.

A row is one head of one token, so a decode fills its tiles as a prefill does. A program takes a few rows of one
request. The first programs take q, and the rest k.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.portable.launch import follow_previous_kernel, kernel, padded, run
from plait.core.portable.ragged import count_requests, count_tiles, find_tile
from plait.core.portable.views import View, fetch, load, store, view
from plait.softmax.rotary import RotaryCall

_ROWS = tl.constexpr(16)
_MAX_BLOCK = 64  # pairs, or plain channels, at a time


class _Operand(NamedTuple):
    x: View | None
    out: View | None
    cu_seqlens: View | None


class _Tables(NamedTuple):
    cos: View | None
    sin: View | None
    starts: View | None


@triton.jit
def _rotate_tile(
    operand: _Operand,
    tile: tl.tensor,
    tokens: tl.tensor,
    advances: tl.tensor,
    tables: _Tables,
    requests: tl.tensor,
    table_rows: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    request, real, row, start, length, _, offset = find_tile(operand.cu_seqlens, tile, requests, tokens, _ROWS, HEADS)
    if offset < length * HEADS:
        rows = offset + tl.arange(0, _ROWS)[:, None]
        steps = rows // HEADS
        index, used = (row, start + steps, rows % HEADS), steps < length
        origin = fetch(tables.starts, (request,), real).to(tl.int64)
        in_tables = (origin >= 0) & (origin < table_rows - (length - 1) * advances)
        positions = origin + steps * advances

        for first in tl.static_range(0, PAIRS, BLOCK):
            pairs = first + tl.arange(0, BLOCK)[None, :]
            paired = used & (pairs < PAIRS)
            c = load(tables.cos, (positions, pairs), paired & real & in_tables)
            s = load(tables.sin, (positions, pairs), paired & real & in_tables)
            c = tl.where(real, tl.where(in_tables, c, float("nan")), 1.0)
            if INTERLEAVED:  # whole rows, since every other channel would be loaded one at a time
                columns = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
                inside = used & (columns < 2 * PAIRS)
                a, b = tl.split(tl.reshape(load(operand.x, index + (columns,), inside), (_ROWS, BLOCK, 2)))
                turned = tl.reshape(tl.join(a * c - b * s, a * s + b * c), (_ROWS, 2 * BLOCK))
                store(operand.out, index + (columns,), turned, inside)
            else:
                a, b = load(operand.x, index + (pairs,), paired), load(operand.x, index + (pairs + PAIRS,), paired)
                store(operand.out, index + (pairs,), a * c - b * s, paired)
                store(operand.out, index + (pairs + PAIRS,), a * s + b * c, paired)
        for first in tl.static_range(2 * PAIRS, D, BLOCK):
            rest = first + tl.arange(0, BLOCK)[None, :]
            kept = used & (rest < D)
            store(operand.out, index + (rest,), fetch(operand.x, index + (rest,), kept), kept)


@kernel
def _rotary_kernel(
    q: _Operand,
    k: _Operand,
    tables: _Tables,
    q_tiles: int,
    q_tokens: int,
    k_tokens: int,
    queries_advance: int,
    requests: int,
    table_rows: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    follow_previous_kernel()

    if tile < q_tiles:
        _rotate_tile(
            q, tile, q_tokens, queries_advance, tables, requests, table_rows, HEADS, D, PAIRS, BLOCK, INTERLEAVED
        )
    else:
        _rotate_tile(
            k, tile - q_tiles, k_tokens, 1, tables, requests, table_rows, KV_HEADS, D, PAIRS, BLOCK, INTERLEAVED
        )


def launch(call: RotaryCall) -> None:
    (_, q_tokens, heads, dim), (_, k_tokens, kv_heads, _) = call.q.shape, call.k.shape
    table_rows, pairs = call.cos.shape
    q_tiles = count_tiles(call.cu_seqlens_q, call.q, _ROWS.value, heads)
    run(
        _rotary_kernel,
        (q_tiles + count_tiles(call.cu_seqlens_k, call.k, _ROWS.value, kv_heads),),
        call.q.device,
        _Operand(view(call.q), view(call.q_out), view(call.cu_seqlens_q)),
        _Operand(view(call.k), view(call.k_out), view(call.cu_seqlens_k)),
        _Tables(view(call.cos), view(call.sin), view(call.starts)),
        q_tiles,
        q_tokens,
        k_tokens,
        int(call.queries_advance),
        count_requests(call.cu_seqlens_q, call.q),
        table_rows,
        HEADS=heads,
        KV_HEADS=kv_heads,
        D=dim,
        PAIRS=pairs,
        BLOCK=min(padded(pairs, 16), _MAX_BLOCK),
        INTERLEAVED=call.interleaved,
        num_warps=2,
    )
