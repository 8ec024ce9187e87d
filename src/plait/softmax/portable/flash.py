"""The attention kernel: an online softmax over dense, packed or paged keys, for prefill and decode alike.

A program takes BM rows of one KV head, and one split of the keys that they see. A row is a (token, query head) pair, so
a GQA group shares every key that is loaded. Keys that none of the rows sees are never read; scores are masked only in
steps that some row sees in part. Prefill is bound by 2 (D + DV) FLOPs a pair, and decode by the cache's bytes.

With `qv` the values also serve as the rest of each key, from the same load. FP8 tiles are widened to q's dtype, which
is exact, and their scales multiply the fp32 scores and output.

In batch-invariant mode a request's own size says which of two launches takes it: see `segments`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.portable.descriptors import rows_of
from plait.core.portable.launch import follow_previous_kernel, kernel
from plait.core.portable.numerics import LN_2, LOG2_E, dot, narrow, tanh
from plait.core.portable.ragged import find_tile, request_span
from plait.core.portable.views import View, fetch, load, store, within
from plait.softmax.portable.fp8 import decode
from plait.softmax.portable.pages import Pages, locate, pages_exist
from plait.softmax.portable.segments import SEGMENT_STEPS, first_partial_row, store_count
from plait.softmax.portable.spans import Lengths, key_span, shorten, visible

_NO_SCORE = tl.constexpr(-1e30)  # finite, so that a step in which a row sees nothing subtracts no infinities


class Results(NamedTuple):
    out: View | None
    lse: View | None
    split_outs: View | None  # written in their place when there are several splits
    split_lses: View | None
    segment_counts: View | None  # only for the launch that takes the short requests of batch-invariant mode


@triton.jit
def _columns(
    x: View, index: tl.tuple, mask: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, WIDTH)[None, :]
    return fetch(x, index + (FIRST + columns,), mask & within(columns, END - FIRST))


@kernel
def flash_kernel(
    q: View,
    k: View,
    v: View,
    lengths: Lengths,
    pages: Pages | None,
    sinks: View | None,
    qv: View | None,
    k_scale: View | None,
    v_scale: View | None,
    results: Results,
    scale: float,
    softcap: float | None,
    left: int,
    right: int,
    requests: int,
    tokens: int,
    capacity: int,
    page_count: int,
    GROUP: tl.constexpr,
    CHUNK: tl.constexpr,
    POSITIVE_SCALE: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
    BD_REST: tl.constexpr,
    BDV: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
    SHORT: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    kv_head, program, programs = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # under a causal mask the last tiles are the longest
    follow_previous_kernel()

    if SEGMENTS > 0:
        own_tiles = tl.num_programs(0) // requests
        request, real, offset = tile // own_tiles, True, tile % own_tiles * BM
        row, start, length, valid = request_span(lengths.cu_seqlens_q, request, requests, tokens)
    else:
        request, real, row, start, length, valid, offset = find_tile(
            lengths.cu_seqlens_q, tile, requests, tokens, BM, GROUP
        )
    if offset >= length * GROUP:
        return
    rows = offset + tl.arange(0, BM)
    step, head = rows // GROUP, kv_head * GROUP + rows % GROUP
    index, in_rows = (row, (start + step)[:, None], head[:, None]), (step < length)[:, None]
    query = _columns(q, index, in_rows, 0, min(D, BD), BD)
    if BD_REST > 0:
        query_rest = _columns(q, index, in_rows, BD, D, BD_REST)
    if qv is not None:
        value_query = _columns(qv, index, in_rows, 0, DV, BDV)
    if k_scale is not None:
        k_factor = load(k_scale, (request, kv_head), real)
    if v_scale is not None:
        v_factor = load(v_scale, (request, kv_head), real)

    used, valid = shorten(length, valid, lengths.seqused_q, request, real)
    used = tl.where(real, used, 0)
    if SEGMENTS > 0:
        in_rows &= (step < SHORT)[:, None]
        partial_index = (first_partial_row(request, row, start, tokens, SHORT) + step[:, None], head[:, None])
        if used > SHORT:
            store_count(results.segment_counts, partial_index, 0, in_rows & (program == 0))
            return
    elif SHORT > 0:
        if real & (used <= SHORT):  # only its padding is left for this launch
            if length <= SHORT:
                return
            in_rows &= (step >= SHORT)[:, None]
            used = 0
    key_start, key_count, keys_valid = key_span(lengths, request, real, capacity)
    valid &= keys_valid
    shift, first_step = key_count - used, offset // GROUP
    tile_first, common_end = visible(first_step + shift, key_count, left, right, CHUNK)
    common_first, tile_end = visible(
        tl.minimum((offset + BM - 1) // GROUP, used - 1) + shift, key_count, left, right, CHUNK
    )
    row_first, row_end = visible(step + shift, key_count, left, right, CHUNK)
    tile_end = tl.where(valid & (first_step < used), tl.maximum(tile_end, tile_first), tile_first)
    steps = tl.cdiv(tile_end - tile_first, BN)
    if SEGMENTS > 0:  # the keys say where they are split, and the batch only how many programs take turns at them
        share = tl.maximum(tl.cdiv(steps, SEGMENTS), SEGMENT_STEPS) * BN
        splits = tl.maximum(tl.cdiv(tile_end - tile_first, share), 1)
        turns = tl.cdiv(splits - program, programs)
        store_count(results.segment_counts, partial_index, splits, in_rows & (program == 0))
    else:
        share, splits, turns = tl.cdiv(steps, programs) * BN, programs, 1

    PAGED: tl.constexpr = pages is not None and pages.size > 0
    # A positive scale commutes with the maximum, and then costs nothing: it joins the exponent's subtraction.
    LATE_SCALE: tl.constexpr = POSITIVE_SCALE and softcap is None
    to_base_2 = (scale if LATE_SCALE else 1.0) * LOG2_E
    for turn in range(turns):
        split = program + turn * programs
        first = tile_first + split * share
        end, sound = tl.minimum(tile_end, first + share), valid
        key_row = request if lengths.cu_seqlens_k is None else 0
        if PAGED:
            sound &= pages_exist(pages, request, key_start + first, key_start + end, page_count)
        elif pages is not None:
            key_row = fetch(pages.table, (request, 0), first < end)
            sound &= (first >= end) | ((key_row >= 0) & (key_row < page_count))
        end = tl.where(sound, end, first)
        if TMA:
            origin = (key_row, key_start + first, kv_head)
            k_tiles, v_tiles = rows_of(k, origin, end - first, D, BN, BD), rows_of(v, origin, end - first, DV, BN, BDV)
            if BD_REST > 0:
                k_rest_tiles = rows_of(k, origin, end - first, D, BN, BD_REST)

        top, total = tl.full([BM], _NO_SCORE, tl.float32), tl.zeros([BM], tl.float32)
        mix = tl.zeros([BM, BDV], tl.float32)
        # Counts from zero: from `first`, Triton 3.8 loses track of alignment and loads one element at a time.
        for done in tl.range(0, end - first, BN, num_stages=STAGES):
            here = first + done
            keys = here + tl.arange(0, BN)
            if TMA:
                key = k_tiles.load([done, 0])
                if BD_REST > 0:
                    key_rest = k_rest_tiles.load([done, BD])
                value = v_tiles.load([done, 0])
            else:
                if PAGED:
                    page, place = locate(pages, request, key_start + keys, keys < end)
                    where = (page[:, None], place[:, None], kv_head)
                else:
                    where = (key_row, (key_start + keys)[:, None], kv_head)
                key = _columns(k, where, (keys < end)[:, None], 0, min(D, BD), BD)
                if BD_REST > 0:
                    key_rest = _columns(k, where, (keys < end)[:, None], BD, D, BD_REST)
                value = _columns(v, where, (keys < end)[:, None], 0, DV, BDV)

            value = decode(value, query.dtype)
            scores = dot(query, tl.trans(decode(key, query.dtype)), None)
            if BD_REST > 0:
                scores = dot(query_rest, tl.trans(decode(key_rest, query.dtype)), scores)
            if k_scale is not None:
                scores *= k_factor
            if qv is not None and v_scale is not None:
                scores += dot(value_query, tl.trans(value), None) * v_factor
            elif qv is not None:
                scores = dot(value_query, tl.trans(value), scores)
            if softcap is not None:
                scores = softcap * tanh(scores * (scale / softcap))
            elif not LATE_SCALE:
                scores *= scale
            if (here < common_first) | (here + BN > common_end):
                seen = (keys[None, :] >= row_first[:, None]) & (keys[None, :] < tl.minimum(row_end, end)[:, None])
                scores = tl.where(seen, scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * to_base_2)
            shares, kept = tl.exp2(scores * to_base_2 - new_top[:, None]), tl.exp2(top - new_top)
            total = total * kept + tl.sum(shares, 1)
            mix = dot(narrow(shares, value.dtype), value, mix * kept[:, None])
            top = new_top

        if v_scale is not None:
            mix *= v_factor
        if sinks is not None:
            sink = tl.where(split == 0, load(sinks, (head,), None) * LOG2_E, -float("inf"))
            new_top = tl.maximum(top, sink)
            kept = tl.exp2(top - new_top)
            mix *= kept[:, None]
            total, top = total * kept + tl.exp2(sink - new_top), new_top
        answered = (step < used) & (total != 0)
        broken = real & (not sound)
        lse = tl.where(broken, float("nan"), tl.where(answered, (top + tl.log2(total)) * LN_2, -float("inf")))[:, None]
        mix = tl.where(
            (answered & (not broken))[:, None], mix * (1.0 / total)[:, None], tl.where(broken, float("nan"), 0.0)
        )
        columns = tl.arange(0, BDV)[None, :]
        if splits == 1:
            store(results.out, index + (columns,), mix, in_rows & within(columns, DV))
            if results.lse is not None:
                store(results.lse, index, lse, in_rows)
        elif SEGMENTS > 0:
            store(results.split_outs, (split,) + partial_index + (columns,), mix, in_rows & within(columns, DV))
            store(results.split_lses, (split,) + partial_index, lse, in_rows)
        else:
            store(results.split_outs, (split,) + index + (columns,), mix, in_rows & within(columns, DV))
            store(results.split_lses, (split,) + index, lse, in_rows)
