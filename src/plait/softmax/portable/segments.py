"""Splits that depend on a request alone, for batch-invariant mode.

A request of at most SHORT queries is short. One launch takes these, with the tiles of a decode, and cuts their keys
into at most SEGMENTS segments of SEGMENT_STEPS steps or more. The kernel here then merges the segments in order.
Another launch takes all other rows, with the tiles of a prefill, and never splits.
"""

import triton
import triton.language as tl

from plait.core.portable.launch import follow_previous_kernel, kernel
from plait.core.portable.ragged import request_span
from plait.core.portable.views import View, at, fetch, store
from plait.softmax.portable.merge import merge_parts

SEGMENT_STEPS = tl.constexpr(8)  # so that a segment's partial result is a few percent of the bytes that it reads
_PARTS = tl.constexpr(8)  # segments merged at a time


@triton.jit
def first_partial_row(
    request: tl.tensor, row: tl.tensor, start: tl.tensor, tokens: tl.tensor, SHORT: tl.constexpr
) -> tl.tensor:
    """Requests' rows never overlap, and all fit in min(batch * tokens, requests * SHORT)."""
    return tl.minimum(tl.cast(row, tl.int64) * tokens + start, request * SHORT)


@triton.jit
def store_count(counts: View, index: tl.tuple, count: tl.tensor, mask: tl.tensor) -> None:
    tl.store(at(counts, index), count, mask)


@kernel
def merge_segments_kernel(
    outs: View,
    lses: View,
    counts: View,
    out: View,
    lse: View | None,
    cu_seqlens: View | None,
    requests: int,
    tokens: int,
    SHORT: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    request, head, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, COLUMNS)
    follow_previous_kernel()

    row, start, length, _ = request_span(cu_seqlens, request, requests, tokens)
    first = first_partial_row(request, row, start, tokens, SHORT)
    for step in range(tl.minimum(length, SHORT)):
        count = fetch(counts, (first + step, head), None)
        if count > 1:  # a single segment went straight to the output
            mix, merged_lse = merge_parts(outs, lses, (first + step, head), count, columns, DIM, _PARTS)
            store(out, (row, start + step, head, columns), mix, columns < DIM)
            if lse is not None:
                store(lse, (row, start + step, head), merged_lse, None)
