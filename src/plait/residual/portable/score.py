"""Scores rows against many weights at once, as a matrix product: (x . w) / rms(x)."""

import triton
import triton.language as tl

from plait.core.portable.launch import ceil_div, describe, follow_previous_kernel, kernel, run
from plait.core.portable.numerics import dot, dot32, narrow, widen
from plait.core.portable.views import View, at, loose_view, store, view
from plait.residual.calls import ScoreCall

_TILE = 64  # tokens, and reads
_STAGE_BYTES = 128  # of each row and weight


@triton.jit
def _product(x: tl.tensor, weights: tl.tensor, total: tl.tensor) -> tl.tensor:
    """A score's error goes into an exponent, so no weight is rounded to the rows' dtype."""
    if x.dtype == weights.dtype and x.dtype != tl.float32:
        return dot(x, weights, total)
    elif x.dtype == tl.bfloat16:
        most = narrow(weights, tl.bfloat16)
        return dot(x, most, dot(x, narrow(widen(weights) - widen(most), tl.bfloat16), total))
    else:
        return dot32(widen(x), widen(weights), total, "tf32x3")


@kernel
def _score_kernel(
    rows: View,
    weights: View,
    scores: View,
    tokens: int,
    count: int,
    reads: int,
    eps: float,
    HIDDEN: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Programs that share rows are neighbours, so that all but the first find them in L2.
    program, read_tiles = tl.program_id(0), tl.cdiv(reads, TILE)
    read = program % read_tiles * TILE + tl.arange(0, TILE)[None, :]
    row = program // read_tiles % count
    token = program // read_tiles // count * TILE + tl.arange(0, TILE)[:, None]
    follow_previous_kernel()

    # The squares are a product's diagonal. If a tile also fed plain arithmetic, Triton would give it a buffer
    # too few on Hopper, and overwrite it while the tensor cores still read it.
    products, squares = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    columns = tl.arange(0, COLUMNS)
    row_cells, weight_cells = at(rows, (token, row, columns[None, :])), at(weights, (read, columns[:, None]))
    for first in range(0, HIDDEN, COLUMNS):
        inside = columns < (COLUMNS if HIDDEN % COLUMNS == 0 else HIDDEN - first)
        skipped = tl.cast(first, tl.int64)
        x = tl.load(row_cells + skipped * rows.strides[2], (token < tokens) & inside[None, :], other=0)
        weight = tl.load(weight_cells + skipped * weights.strides[1], (read < reads) & inside[:, None], other=0)
        if x.dtype == tl.float16 and weight.dtype != tl.float16:
            x = widen(x)  # for both products, since widening is such arithmetic
        products, squares = _product(x, weight, products), _product(x, tl.trans(x), squares)
    on_diagonal = tl.arange(0, TILE)[:, None] == tl.arange(0, TILE)[None, :]
    products *= tl.rsqrt(tl.sum(tl.where(on_diagonal, squares, 0.0), 1, keep_dims=True) / HIDDEN + eps)
    store(scores, (token, row, read), products, (token < tokens) & (read < reads))


def launch(call: ScoreCall) -> None:
    (tokens, count, hidden), reads = call.rows.shape, call.score_weights.shape[0]
    columns = _STAGE_BYTES // max(call.rows.element_size(), call.score_weights.element_size())
    run(
        _score_kernel,
        (ceil_div(tokens, _TILE) * count * ceil_div(reads, _TILE),),
        call.rows.device,
        *(view(call.rows), view(call.score_weights), loose_view(call.scores)),
        *(tokens, count, reads, call.eps),
        HIDDEN=hidden,
        TILE=_TILE,
        COLUMNS=columns,
        num_stages=4 if describe(call.rows.device).shared_memory > 128 << 10 else 2,
    )
