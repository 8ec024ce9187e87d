"""Which queries and keys a request uses, and which of those keys a query sees. Lengths are bounded on the device."""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.portable.ragged import clamp
from plait.core.portable.views import View, fetch


class Lengths(NamedTuple):
    cu_seqlens_q: View | None
    cu_seqlens_k: View | None
    seqused_q: View | None
    seqused_k: View | None
    first_key: View | None


@triton.jit
def shorten(length: tl.tensor, valid: tl.tensor, used: View | None, request: tl.tensor, real: tl.tensor) -> tl.tuple:
    if used is not None:
        wanted = fetch(used, (request,), real)
        length = clamp(wanted, length)
        valid &= length == wanted
    return length, valid


@triton.jit
def key_span(lengths: Lengths, request: tl.tensor, real: tl.tensor, capacity: tl.tensor) -> tl.tuple:
    """(start, count, valid) of the keys that a request uses."""
    start, count, valid = 0, capacity, True
    if lengths.cu_seqlens_k is not None:
        own_start = fetch(lengths.cu_seqlens_k, (request,), real)
        own_end = fetch(lengths.cu_seqlens_k, (request + 1,), real)
        valid = (own_start >= 0) & (own_start <= own_end) & (own_end <= capacity)
        start, count = clamp(own_start, capacity), clamp(own_end - own_start, capacity)
    count, valid = shorten(count, valid, lengths.seqused_k, request, real)
    if lengths.first_key is not None:
        skipped, valid = shorten(count, valid, lengths.first_key, request, real)
        start, count = start + skipped, count - skipped
    return start, count, valid


@triton.jit
def visible(
    position: tl.tensor,
    count: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    """(first, end) of the keys that a query sees. Neither falls as the position rises."""
    first, end = position - left, position + right + 1
    if CHUNK > 0:
        chunk_start = tl.maximum(position, 0) // CHUNK * CHUNK
        first = tl.maximum(first, chunk_start)
        end = tl.minimum(end, tl.where(position < 0, 0, chunk_start + CHUNK))
    return clamp(first, count), clamp(end, count)
