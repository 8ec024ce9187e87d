"""Reads lengths and page tables on the host, for the full checks and the `torch` backend."""

from typing import NamedTuple

import torch
from torch import Tensor

from plait.core.checks import fail
from plait.core.ragged import Span, read_spans
from plait.softmax.calls import AppendCall, AttentionCall


class Request(NamedTuple):
    """The queries and keys in use. With a page table, `keys` counts along the table's row."""

    queries: Span
    keys: Span


def _function(call: AttentionCall) -> str:
    return "attention" if call.page_table is None else "paged_attention"


def _read_counts(function: str, name: str, counts: Tensor, spans: list[Span], room: str, fix: str) -> list[int]:
    """Reads a count for each span, which must fit inside it."""
    values = counts.tolist()
    for index, (value, span) in enumerate(zip(values, spans, strict=True)):
        if not 0 <= value <= span.end - span.start:
            fail(function, f"{name}[{index}] is {value}, but must be from 0 to {span.end - span.start}, {room}", fix)
    return values


def _shorten(
    function: str, name: str, lengths: Tensor | None, spans: list[Span], room: str, fix: str = "check the lengths"
) -> list[Span]:
    if lengths is None:
        return spans
    values = _read_counts(function, name, lengths, spans, room, fix)
    return [Span(row, start, start + length) for (row, start, _), length in zip(spans, values, strict=True)]


def _cached_spans(function: str, page_table: Tensor, page_size: int, cache_seqlens: Tensor | None) -> list[Span]:
    requests, max_pages = page_table.shape
    spans = [Span(row, 0, max_pages * page_size) for row in range(requests)]
    room, fix = "the keys that a row of page_table holds", "check the lengths, or widen page_table"
    return _shorten(function, "cache_seqlens", cache_seqlens, spans, room, fix)


def read_requests(call: AttentionCall) -> list[Request]:
    function = _function(call)
    queries = read_spans(function, "cu_seqlens_q", call.cu_seqlens_q, call.q)
    queries = _shorten(function, "seqused_q", call.seqused_q, queries, "the request's rows of q")
    if call.page_table is None:
        keys = read_spans(function, "cu_seqlens_k", call.cu_seqlens_k, call.k)
        keys = _shorten(function, "seqused_k", call.seqused_k, keys, "the request's rows of k")
    else:
        keys = _cached_spans(function, call.page_table, call.k.shape[1], call.seqused_k)
    if call.first_key is not None:
        room, fix = "the end of the request's keys", "count both from the request's first row"
        skips = _read_counts(function, "first_key", call.first_key, keys, room, fix)
        keys = [Span(row, start + skip, end) for (row, start, end), skip in zip(keys, skips, strict=True)]
    return [Request(*spans) for spans in zip(queries, keys, strict=True)]


def key_ranges(call: AttentionCall, request: Request) -> tuple[Tensor, Tensor]:
    """Query i sees the keys from `starts[i]` up to `ends[i]`, counted like `request.keys`. Both are on the CPU."""
    queries, keys = request.queries.end - request.queries.start, request.keys.end - request.keys.start
    positions = torch.arange(keys - queries, keys, device="cpu")
    starts, ends = torch.zeros_like(positions), torch.full_like(positions, keys)
    if call.left is not None:
        starts = starts.maximum(positions - call.left)
    if call.right is not None:
        ends = ends.minimum(positions + call.right + 1)
    if call.chunk:
        chunk_starts = positions // call.chunk * call.chunk
        starts, ends = starts.maximum(chunk_starts), ends.minimum(chunk_starts + call.chunk)
    return starts + request.keys.start, ends + request.keys.start


def seen_keys(starts: Tensor, ends: Tensor) -> range:
    """From the first to the last key that any of these queries sees."""
    sees = starts < ends
    return range(int(starts[sees].min()), int(ends[sees].max())) if sees.any() else range(0)


def _check_pages(function: str, page_table: Tensor, cache: Tensor, row: int, keys: range) -> None:
    if not keys:
        return
    pages, page_size = cache.shape[:2]
    first = keys[0] // page_size
    entries = page_table[row, first : keys[-1] // page_size + 1]
    outside = ((entries < 0) | (entries >= pages)).nonzero()
    if len(outside):
        column = first + int(outside[0])
        fail(
            function,
            f"page_table[{row}, {column}] is {int(page_table[row, column])}, but the cache has {pages} pages",
            "give the request a page for each key in use, or check cache_seqlens",
        )


def check_attention(call: AttentionCall) -> None:
    requests = read_requests(call)
    if call.page_table is not None:
        page_table = call.page_table.cpu()
        for request in requests:
            _check_pages(_function(call), page_table, call.k, request.keys.row, seen_keys(*key_ranges(call, request)))


def read_appends(call: AppendCall) -> list[tuple[Span, Tensor]]:
    """Each request's new tokens, and the cell (page * page_size + offset) that each goes to, on the CPU."""
    page_table, page_size = call.page_table.cpu(), call.k_cache.shape[1]
    capacity = page_table.shape[1] * page_size
    new = read_spans("append_kv", "cu_seqlens", call.cu_seqlens, call.k)
    cached = _cached_spans("append_kv", page_table, page_size, call.cache_seqlens)
    appends = []
    for tokens, (row, _, start) in zip(new, cached, strict=True):
        end = start + tokens.end - tokens.start
        if end > capacity:
            fail(
                "append_kv",
                f"request {row} would grow from {start} to {end} keys, but a row of page_table holds {capacity}",
                "pass cache_seqlens as it is before the append, or widen page_table",
            )
        _check_pages("append_kv", page_table, call.k_cache, row, range(start, end))
        keys = torch.arange(start, end, device="cpu")
        appends.append((tokens, page_table[row, keys // page_size].long() * page_size + keys % page_size))
    return appends


def check_append(call: AppendCall) -> None:
    appends = read_appends(call)
    if not appends:
        return
    cells, writes = torch.cat([cells for _, cells in appends]).unique(return_counts=True)
    if (writes > 1).any():
        page, offset = divmod(int(cells[writes > 1][0]), call.k_cache.shape[1])
        fail(
            "append_kv",
            f"page_table sends two new tokens to row {offset} of page {page}",
            "copy a shared page before appending to it",
        )
