"""Copies or quantises new keys and values into a paged cache. A program takes a few tokens of one request's head."""

import triton
import triton.language as tl

from plait.core.portable.launch import follow_previous_kernel, kernel, run
from plait.core.portable.numerics import widen
from plait.core.portable.ragged import clamp, count_requests, count_tiles, find_tile
from plait.core.portable.views import View, fetch, loose_view, store, view
from plait.softmax.calls import AppendCall
from plait.softmax.portable.fp8 import encode, stored_view
from plait.softmax.portable.pages import Pages, locate, pages_of

_TOKENS, _COLUMNS = tl.constexpr(16), tl.constexpr(64)


@triton.jit
def _copy(
    source: View,
    here: tl.tuple,
    cache: View,
    there: tl.tuple,
    scales: View | None,
    request: tl.tensor,
    mask: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    for first in tl.static_range(0, DIM, _COLUMNS):
        columns = first + tl.arange(0, _COLUMNS)[None, :]
        inside = mask & (columns < DIM)
        x = fetch(source, here + (columns,), inside)
        if scales is not None:
            x = encode(tl.div_rn(widen(x), fetch(scales, (request, here[2]), None)))
        elif x.dtype != cache.base.dtype.element_ty:
            x = encode(widen(x))
        store(cache, there + (columns,), x, inside)


@kernel
def _append_kernel(
    k: View,
    v: View,
    k_cache: View,
    v_cache: View,
    pages: Pages,
    cache_seqlens: View,
    cu_seqlens: View | None,
    k_scale: View | None,
    v_scale: View | None,
    requests: int,
    tokens: int,
    page_count: int,
    capacity: int,
    D: tl.constexpr,
    DV: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    follow_previous_kernel()

    request, real, row, start, length, valid, offset = find_tile(
        cu_seqlens, tl.program_id(0), requests, tokens, _TOKENS, 1
    )
    if (offset < length) & real & valid:
        stored, steps = fetch(cache_seqlens, (request,), None), offset + tl.arange(0, _TOKENS)[:, None]
        keys = clamp(stored, capacity) + steps
        wanted = (steps < length) & (stored >= 0) & (keys < capacity)
        page, place = locate(pages, request, keys, wanted)
        wanted &= (page >= 0) & (page < page_count)
        _copy(k, (row, start + steps, head), k_cache, (page, place, head), k_scale, request, wanted, D)
        _copy(v, (row, start + steps, head), v_cache, (page, place, head), v_scale, request, wanted, DV)


def launch(call: AppendCall) -> None:
    _, tokens, heads, dim = call.k.shape
    page_count, page_size = call.k_cache.shape[:2]
    run(
        _append_kernel,
        (count_tiles(call.cu_seqlens, call.k, _TOKENS.value), heads),
        call.k.device,
        stored_view(call.k),
        stored_view(call.v),
        stored_view(call.k_cache),
        stored_view(call.v_cache),
        pages_of(call.page_table, call.k_cache),
        view(call.cache_seqlens),
        view(call.cu_seqlens),
        loose_view(call.k_scale),
        loose_view(call.v_scale),
        count_requests(call.cu_seqlens, call.k),
        tokens,
        page_count,
        call.page_table.shape[1] * page_size,
        D=dim,
        DV=call.v.shape[3],
    )
