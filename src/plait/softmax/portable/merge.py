"""Merges partial attention results by their log-sum-exps. A program takes some columns of one row.

It reads them from all parts before it writes them, so `out` may be a part. Ring attention accumulates that way.
"""

import triton
import triton.language as tl

from plait.core.portable.launch import ceil_div, follow_previous_kernel, kernel, padded, run
from plait.core.portable.numerics import exp
from plait.core.portable.views import View, load, loose_view, store, view
from plait.softmax.calls import MergeCall

_FEW_PARTS = 4


@triton.jit
def merge_parts(
    outs: View,
    lses: View,
    index: tl.tuple,
    part_count: tl.tensor,
    columns: tl.tensor,
    DIM: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tuple:
    """(some columns of the output, the log-sum-exp) of one row."""
    top, total, mix = -float("inf"), 0.0, tl.zeros(columns.shape, tl.float32)
    for first in range(0, part_count, PARTS):
        parts = first + tl.arange(0, PARTS)
        present = parts < part_count
        logs = load(lses, (parts,) + index, present)
        partials = load(outs, (parts[:, None],) + index + (columns[None, :],), present[:, None] & (columns < DIM))
        counted = present & (tl.abs(logs) != float("inf"))
        logs = tl.where(counted, logs, -float("inf"))
        new_top = tl.maximum(top, tl.max(logs))
        pivot = tl.where(new_top == -float("inf"), 0.0, new_top)
        shares, kept = exp(logs - pivot), exp(top - pivot)
        mix = mix * kept + tl.sum(tl.where(counted[:, None], partials * shares[:, None], 0.0), 0)
        top, total = new_top, total * kept + tl.sum(shares)
    return mix / tl.where(total == 0, 1.0, total), top + tl.log(total)


@kernel
def _merge_kernel(
    outs: View,
    lses: View,
    out: View,
    lse: View | None,
    part_count: int,
    tokens: int,
    heads: int,
    DIM: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    index = (row // heads // tokens, row // heads % tokens, row % heads)
    follow_previous_kernel()

    mix, merged_lse = merge_parts(outs, lses, index, part_count, columns, DIM, PARTS)
    store(out, index + (columns,), mix, columns < DIM)
    if lse is not None:
        store(lse, index, merged_lse, tl.program_id(1) == 0)


def launch(call: MergeCall) -> None:
    part_count, batch, tokens, heads, dim = call.outs.shape
    # Many parts come with few rows, and latency rules: put them all in flight at once.
    parts, columns, warps = (_FEW_PARTS, 256, 1) if part_count <= _FEW_PARTS else (64, 32, 4)
    columns = min(columns, padded(dim))
    run(
        _merge_kernel,
        (batch * tokens * heads, ceil_div(dim, columns)),
        call.outs.device,
        view(call.outs),
        loose_view(call.lses),
        view(call.out),
        loose_view(call.lse),
        part_count,
        tokens,
        heads,
        DIM=dim,
        PARTS=parts,
        COLUMNS=columns,
        num_warps=warps,
        num_stages=1,
    )
