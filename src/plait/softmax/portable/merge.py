"""Merges partial attention results by their log-sum-exps. A program takes some columns of a few rows."""

import triton.language as tl

from plait.core.portable.launch import ceil_div, follow_previous_kernel, kernel, padded, run
from plait.core.portable.numerics import exp
from plait.core.portable.views import View, load, loose_view, store, view
from plait.softmax.calls import MergeCall

_FEW_PARTS = 4


@kernel
def _merge_kernel(
    outs: View,
    lses: View,
    out: View,
    lse: View | None,
    part_count: int,
    row_count: int,
    tokens: int,
    heads: int,
    DIM: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    index, in_rows = (rows // heads // tokens, rows // heads % tokens, rows % heads), rows < row_count
    follow_previous_kernel()

    top = tl.full([1, ROWS, 1], -float("inf"), tl.float32)
    total, mix = tl.zeros([1, ROWS, 1], tl.float32), tl.zeros([1, ROWS, COLUMNS], tl.float32)
    for first in range(0, part_count, PARTS):
        parts = first + tl.arange(0, PARTS)[:, None, None]
        present = (parts < part_count) & in_rows
        logs = load(lses, (parts,) + index, present)
        partials = load(outs, (parts,) + index + (columns,), present & (columns < DIM))
        counted = present & (tl.abs(logs) != float("inf"))
        logs = tl.where(counted, logs, -float("inf"))
        new_top = tl.maximum(top, tl.max(logs, 0, keep_dims=True))
        pivot = tl.where(new_top == -float("inf"), 0.0, new_top)
        shares, kept = exp(logs - pivot), exp(top - pivot)
        mix = mix * kept + tl.sum(tl.where(counted, partials * shares, 0.0), 0, keep_dims=True)
        total = total * kept + tl.sum(shares, 0, keep_dims=True)
        top = new_top

    store(out, index + (columns,), mix / tl.where(total == 0, 1.0, total), in_rows & (columns < DIM))
    if lse is not None:
        store(lse, index, top + tl.log(total), in_rows & (tl.program_id(1) == 0))


def launch(call: MergeCall) -> None:
    part_count, batch, tokens, heads, dim = call.outs.shape
    row_count = batch * tokens * heads
    # Many parts come with few rows, and latency rules: put them all in flight at once.
    parts, rows, columns = (_FEW_PARTS, 4, 128) if part_count <= _FEW_PARTS else (64, 1, 32)
    columns = min(columns, padded(dim))
    run(
        _merge_kernel,
        (ceil_div(row_count, rows), ceil_div(dim, columns)),
        call.outs.device,
        view(call.outs),
        loose_view(call.lses),
        view(call.out),
        loose_view(call.lse),
        part_count,
        row_count,
        tokens,
        heads,
        DIM=dim,
        PARTS=parts,
        ROWS=rows,
        COLUMNS=columns,
        num_stages=1,
    )
