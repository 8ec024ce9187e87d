"""Finds keys in a paged cache, and bounds the pages."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from plait.core.portable.views import View, fetch, loose_view

_SCAN = tl.constexpr(256)  # table entries checked at a time


class Pages(NamedTuple):
    table: View | None
    size: tl.constexpr  # 0 if each request has one page, so that a plain cache's length is no reason to recompile


def pages_of(table: Tensor, cache: Tensor) -> Pages:
    return Pages(loose_view(table), tl.constexpr(cache.shape[1] if table.shape[1] > 1 else 0))


@triton.jit
def locate(pages: Pages, request: tl.tensor, keys: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """(page, row) of each of a request's keys."""
    if pages.size == 0:
        return fetch(pages.table, (request, 0 * keys), mask), keys
    else:
        unsigned = keys.to(tl.uint32)  # spares the division its care for signs
        return fetch(pages.table, (request, unsigned // pages.size), mask), unsigned % pages.size


@triton.jit
def pages_exist(pages: Pages, request: tl.tensor, first: tl.tensor, end: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Whether keys `first` to `end` of a request all lie in one of the cache's `count` pages."""
    missing = tl.zeros([_SCAN], tl.int32)
    stop = tl.where(first < end, tl.cdiv(end, pages.size), 0)
    for start in range(first // pages.size, stop, _SCAN):
        entries = start + tl.arange(0, _SCAN)
        page = fetch(pages.table, (request, entries), entries < stop)
        missing |= ((entries < stop) & ((page < 0) | (page >= count))).to(tl.int32)
    return tl.max(missing) == 0
