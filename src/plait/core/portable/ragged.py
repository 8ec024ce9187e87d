"""Finds a program's share of a ragged batch on the device, so that no length is ever read back.

A packed batch of N requests has N + 2 segments: the rows before the first request, the requests, and the rows after the
last. Segment s starts at the largest boundary up to its own, clamped to the tokens. So segments never overlap, whatever
`cu_seqlens` holds, and a request whose boundaries had to be moved is marked invalid. Its tiles are numbered from
start // tile + s, which leaves room for every segment without a prefix sum; a few numbers stay unused.
"""

import triton
import triton.language as tl
from torch import Tensor

from plait.core.portable.launch import ceil_div
from plait.core.portable.views import View, fetch

_SCAN = tl.constexpr(128)  # boundaries read at a time
_RANKED = tl.constexpr(32)  # with more requests than this, the order hardly matters


def count_requests(cu_seqlens: Tensor | None, x: Tensor) -> int:
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def count_tiles(cu_seqlens: Tensor | None, x: Tensor, tile: int, rows_per_token: int = 1) -> int:
    """How many tile numbers a batch x [batch, tokens, ...] can use."""
    rows = x.shape[1] * rows_per_token
    if cu_seqlens is None or rows == 0:
        return x.shape[0] * ceil_div(rows, tile)
    return rows // tile + count_requests(cu_seqlens, x) + 2


@triton.jit
def clamp(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), limit).to(tl.int32)


@triton.jit
def request_span(cu_seqlens: View | None, request: tl.tensor, requests: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """(row, start, length, valid): the request's tokens are x[row, start : start + length].

    Requests -1 and `requests` stand for the rows before and after the real ones.
    """
    if cu_seqlens is None:
        return request, 0, tokens, True
    else:
        own_start = fetch(cu_seqlens, (request,), request >= 0)
        own_end = tl.where(request < requests, fetch(cu_seqlens, (request + 1,), request < requests), tokens)
        earlier = tl.zeros([_SCAN], tl.int32)
        for first in range(0, request + 1, _SCAN):
            index = first + tl.arange(0, _SCAN)
            earlier = tl.maximum(earlier, clamp(fetch(cu_seqlens, (index,), index <= request), tokens))
        start = tl.max(earlier)
        end = tl.maximum(start, clamp(own_end, tokens))
        return 0, start, end - start, (start == own_start) & (end == own_end)


@triton.jit
def first_tile(
    cu_seqlens: View | None,
    request: tl.tensor,
    start: tl.tensor,
    tokens: tl.tensor,
    TILE: tl.constexpr,
    ROWS_PER_TOKEN: tl.constexpr,
) -> tl.tensor:
    if cu_seqlens is None:
        return request * tl.cdiv(tokens * ROWS_PER_TOKEN, TILE)
    else:
        return start * ROWS_PER_TOKEN // TILE + request + 1


@triton.jit
def find_tile(
    cu_seqlens: View | None,
    tile: tl.tensor,
    requests: tl.tensor,
    tokens: tl.tensor,
    TILE: tl.constexpr,
    ROWS_PER_TOKEN: tl.constexpr,
) -> tl.tuple:
    """(request, real, row, start, length, valid, offset) of a tile, with `offset` its first row within the request.

    `real` is false for rows of no request. An unused tile's offset lies beyond its request.
    """
    if cu_seqlens is None:
        request = tile // tl.cdiv(tokens * ROWS_PER_TOKEN, TILE)
        real = True
    else:
        # Boundary j rules out every request from max(j, tile - its own tile) on.
        ruled_out = tl.zeros([_SCAN], tl.int32) + requests + 1
        for first in range(0, requests + 1, _SCAN):
            index = first + tl.arange(0, _SCAN)
            bound = clamp(fetch(cu_seqlens, (index,), index <= requests), tokens)
            ruled_out = tl.minimum(ruled_out, tl.maximum(index, tile - bound * ROWS_PER_TOKEN // TILE))
        request = tl.min(ruled_out) - 1
        real = (request >= 0) & (request < requests)
    row, start, length, valid = request_span(cu_seqlens, request, requests, tokens)
    offset = (tile - first_tile(cu_seqlens, request, start, tokens, TILE, ROWS_PER_TOKEN)) * TILE
    return request, real, row, start, length, valid, offset


@triton.jit
def _lengths(cu_seqlens: View, index: tl.tensor, mask: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return clamp(fetch(cu_seqlens, (index + 1,), mask) - fetch(cu_seqlens, (index,), mask), tokens)


@triton.jit
def longest_first(cu_seqlens: View | None, rank: tl.tensor, requests: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The request to start `rank`-th, so that a long one does not run alone at the end."""
    request = rank
    if cu_seqlens is not None:
        if requests > 1 and requests <= _RANKED:
            index = tl.arange(0, _RANKED)
            order = _lengths(cu_seqlens, index, index < requests, tokens).to(tl.int64) * _RANKED - index
            ahead = tl.sum((order[None, :] > order[:, None]).to(tl.int32), 1)
            request = tl.sum(tl.where(ahead == rank, index, 0))
    return request


@triton.jit
def rank_by_length(cu_seqlens: View | None, request: tl.tensor, requests: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """How many requests are longer than this one, or as long and earlier."""
    if cu_seqlens is None:
        return request
    else:
        own, ahead = _lengths(cu_seqlens, request, True, tokens), tl.zeros([_SCAN], tl.int32)
        for first in range(0, requests, _SCAN):
            index = first + tl.arange(0, _SCAN)
            length = _lengths(cu_seqlens, index, index < requests, tokens)
            ahead += ((length > own) | ((length == own) & (index < request))).to(tl.int32)
        return tl.sum(ahead)


@triton.jit
def count_longer(cu_seqlens: View | None, length: tl.tensor, requests: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """(how many requests are longer than `length`, the tokens of all requests)"""
    if cu_seqlens is None:
        return tl.where(tokens > length, requests, 0), tl.cast(requests, tl.int64) * tokens
    else:
        longer, total = tl.zeros([_SCAN], tl.int32), tl.zeros([_SCAN], tl.int32)
        for first in range(0, requests, _SCAN):
            index = first + tl.arange(0, _SCAN)
            lengths = _lengths(cu_seqlens, index, index < requests, tokens)
            longer, total = longer + (lengths > length).to(tl.int32), total + lengths
        return tl.sum(longer), tl.sum(total)


@triton.jit
def request_at(cu_seqlens: View | None, position: tl.tensor, requests: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """(request, token) of the `position`-th token of a batch, counted through all its rows."""
    if cu_seqlens is None:
        return (position // tokens).to(tl.int32), (position % tokens).to(tl.int32)
    else:
        beyond = tl.zeros([_SCAN], tl.int32) + requests + 1
        for first in range(0, requests + 1, _SCAN):
            index = first + tl.arange(0, _SCAN)
            bound = fetch(cu_seqlens, (index,), index <= requests)
            beyond = tl.where(bound > position, tl.minimum(beyond, index), beyond)
        return tl.min(beyond) - 1, position.to(tl.int32)


@triton.jit
def tiles_before(cu_seqlens: View | None, request: tl.tensor, tokens: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """The exact number of tiles that the earlier requests fill."""
    if cu_seqlens is None:
        return request * tl.cdiv(tokens, TILE)
    else:
        counts = tl.zeros([_SCAN], tl.int32)
        for first in range(0, request, _SCAN):
            index = first + tl.arange(0, _SCAN)
            counts += tl.cdiv(_lengths(cu_seqlens, index, index < request, tokens), TILE)
        return tl.sum(counts)
