"""Copies new keys and values into a paged cache. A program takes a few tokens of one head of one request."""

import triton
import triton.language as tl

from plait.core.portable.launch import follow_previous_kernel, kernel, run
from plait.core.portable.ragged import clamp, count_requests, count_tiles, find_tile
from plait.core.portable.views import View, fetch, store, view
from plait.softmax.calls import AppendCall
from plait.softmax.portable.pages import Pages, locate, pages_of

_TOKENS, _COLUMNS = tl.constexpr(16), tl.constexpr(64)


@triton.jit
def _copy(source: View, here: tl.tuple, cache: View, there: tl.tuple, mask: tl.tensor, DIM: tl.constexpr) -> None:
    for first in tl.static_range(0, DIM, _COLUMNS):
        columns = first + tl.arange(0, _COLUMNS)[None, :]
        inside = mask & (columns < DIM)
        store(cache, there + (columns,), fetch(source, here + (columns,), inside), inside)


@kernel
def _append_kernel(
    k: View,
    v: View,
    k_cache: View,
    v_cache: View,
    pages: Pages,
    cache_seqlens: View,
    cu_seqlens: View | None,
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
        _copy(k, (row, start + steps, head), k_cache, (page, place, head), wanted, D)
        _copy(v, (row, start + steps, head), v_cache, (page, place, head), wanted, DV)


def why_not(call: AppendCall) -> str | None:
    return "the kernel takes no FP8" if call.k_cache.element_size() == 1 else None


def launch(call: AppendCall) -> None:
    _, tokens, heads, dim = call.k.shape
    page_count, page_size = call.k_cache.shape[:2]
    run(
        _append_kernel,
        (count_tiles(call.cu_seqlens, call.k, _TOKENS.value), heads),
        call.k.device,
        view(call.k),
        view(call.v),
        view(call.k_cache),
        view(call.v_cache),
        pages_of(call.page_table, call.k_cache),
        view(call.cache_seqlens),
        view(call.cu_seqlens),
        count_requests(call.cu_seqlens, call.k),
        tokens,
        page_count,
        call.page_table.shape[1] * page_size,
        D=dim,
        DV=call.v.shape[3],
    )
