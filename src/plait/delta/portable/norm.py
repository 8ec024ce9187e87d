"""Gated RMSNorm. A program takes a few heads' rows; the floor is three rows of traffic for each."""

import triton.language as tl

from plait.core.portable.launch import ceil_div, follow_previous_kernel, kernel, padded, run
from plait.core.portable.numerics import sigmoid
from plait.core.portable.views import View, load, store, view, within
from plait.delta.calls import NormCall

_MAX_DIM = 65536


@kernel
def _norm_kernel(
    x: View,
    z: View,
    weight: View,
    out: View,
    eps: float,
    row_count: int,
    tokens: int,
    heads: int,
    DIM: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    index = (rows // heads // tokens, rows // heads % tokens, rows % heads, columns)
    inside = (rows < row_count) & within(columns, DIM)
    follow_previous_kernel()

    gain = load(weight, (columns,), within(columns, DIM))
    value, gate = load(x, index, inside), load(z, index, inside)
    gain *= sigmoid(gate)
    if SILU:
        gain *= gate
    value *= tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / DIM + eps)
    tl.debug_barrier()  # out may be x, and in a narrow tile several warps read the same element
    store(out, index, value * gain, inside)


def why_not(call: NormCall) -> str | None:
    if call.x.shape[3] > _MAX_DIM:
        return f"the row size {call.x.shape[3]} is above the kernel's {_MAX_DIM}"
    return None


def launch(call: NormCall) -> None:
    batch, tokens, heads, dim = call.x.shape
    block, row_count = padded(dim), batch * tokens * heads
    rows = max(1, 2048 // block)
    run(
        _norm_kernel,
        (ceil_div(row_count, rows) if dim else 0,),
        call.x.device,
        view(call.x),
        view(call.z),
        view(call.weight),
        view(call.out),
        call.eps,
        row_count,
        tokens,
        heads,
        DIM=dim,
        SILU=call.silu,
        ROWS=rows,
        BLOCK=block,
        num_warps=min(rows * block // 512, 16),
    )
