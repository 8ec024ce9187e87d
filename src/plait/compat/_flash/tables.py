"""Page tables and key counts, made on the device from the ways that FlashAttention describes a cache."""

import torch
from torch import Tensor

from plait.core.checks import INDICES, Dims, fail


def count_requests(function: str, q: Tensor, cu_seqlens_q: Tensor | None) -> int:
    if cu_seqlens_q is None:
        return q.shape[0]
    Dims(function).boundaries("cu_seqlens_q", cu_seqlens_q)
    return cu_seqlens_q.shape[0] - 1


def repeated(length: int, rows: Tensor) -> Tensor:
    return torch.full(rows.shape[:1], length, dtype=torch.int32, device=rows.device)


def key_counts(function: str, lengths: int | Tensor | None, page_table: Tensor, k_cache: Tensor) -> Tensor:
    """Without `lengths`, every page of the table is full."""
    if lengths is None or isinstance(lengths, int):
        Dims(function).check("page_table", page_table, "requests max_pages", INDICES)
        return repeated(page_table.shape[1] * k_cache.shape[1] if lengths is None else lengths, page_table)
    return lengths


def picked_rows(function: str, page_table: Tensor | None, cache_batch_idx: Tensor) -> Tensor:
    """The table of the requests that `cache_batch_idx` picks. A row of an unpaged cache is one page."""
    dims = Dims(function)
    dims.check("cache_batch_idx", cache_batch_idx, "requests", INDICES)
    if page_table is None:
        return cache_batch_idx.unsqueeze(1)
    dims.check("page_table", page_table, "rows max_pages", INDICES)
    if dims["rows"] == 0 and dims["requests"] > 0:
        fail(function, "cache_batch_idx picks rows of page_table, which has none", "pass the whole table")
    # Indexing would wrap a negative row, and abort the process on a large one. Such a request gets no pages.
    rows = cache_batch_idx.clamp(0, max(dims["rows"] - 1, 0))
    return page_table.index_select(0, rows).masked_fill((rows != cache_batch_idx).unsqueeze(1), -1)
