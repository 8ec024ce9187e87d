"""Attention residuals in one pass on Hopper.

    s_j = (x_j . w) / rms(x_j)        m = sum_j softmax(s)_j x_j        out = m / rms(m) * gain

The floor is nvb + 2 rows of traffic a token. Blocks stay, and take tokens in turn. Four warps copy their rows into a
ring in shared memory (`queue.py`), and four or eight mix them (`mixer.py`).

Nothing about a token's arithmetic depends on the batch, so its bits never do.
"""

import torch
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import kernel
from plait.core.portable.launch import describe, run
from plait.residual.calls import ResidualCall
from plait.residual.hopper.mixer import mix_tokens
from plait.residual.hopper.queue import load_rows, make_ring, prefetch_token
from plait.residual.hopper.rows import MOST_COLUMNS, prefetch_weight
from plait.residual.portable.operands import Results, Sources, Weights, operands

_LEAST_COLUMNS = 2048  # at 1024, a large batch takes up to 1.5 times as long as on `triton`
_ALIGNMENT = 16  # Triton knows that a stride is aligned only if it is a multiple of this many elements


@kernel
def mix_kernel(
    sources: Sources,
    weights: Weights,
    results: Results,
    count: int,
    written_row: int,
    scale: float,
    eps: float,
    norm_eps: float,
    tokens: int,
    HIDDEN: gl.constexpr,
    WARPS: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    SUMMANDS: gl.constexpr = len(sources.summands)
    LIVE: gl.constexpr = 1 if sources.addend is None else 2
    # With about a token for each block, latency rules. In a larger batch, hints would slow the stream.
    if tokens <= 3 * gl.num_programs(0) // 2:
        prefetch_token(sources, count, HIDDEN)
        if gl.program_id(0) == 0:  # blocks that ask for the same lines wait for each other
            prefetch_weight(weights.score, HIDDEN)
            prefetch_weight(weights.factor, HIDDEN)
            prefetch_weight(weights.norm, HIDDEN)
    ring = make_ring(sources.prefix.base.dtype.element_ty, DEPTH, HIDDEN)
    # The loader is the default partition, since another's arguments take registers, and it may have many.
    gl.warp_specialize(
        [
            (load_rows, (ring, sources, tokens, count, HIDDEN)),
            (
                mix_tokens,
                (ring, weights, results, count, written_row, scale, eps, norm_eps, tokens, SUMMANDS, LIVE, HIDDEN),
            ),
        ],
        [WARPS],
        [216 if WARPS == 8 else 208],
    )


def why_not(call: ResidualCall) -> str | None:
    hidden, most = call.prefix.shape[1], MOST_COLUMNS.value
    if call.prefix.dtype not in (torch.bfloat16, torch.float16):
        return f"the kernel takes bfloat16 and float16, not {call.prefix.dtype}"
    if hidden % _ALIGNMENT or not _LEAST_COLUMNS <= hidden <= most:
        return f"the kernel takes hidden sizes from {_LEAST_COLUMNS} to {most} in steps of {_ALIGNMENT}, not {hidden}"
    for x in (call.prefix, call.addend, *call.summands, *call.frozen()[0]):
        if x is not None and (x.stride(-1) != 1 or any(size % _ALIGNMENT for size in (x.data_ptr(), *x.stride()[:-1]))):
            return f"the kernel takes contiguous rows that start at multiples of {_ALIGNMENT} elements"
    return None


def launch(call: ResidualCall) -> None:
    (tokens, hidden), device = call.prefix.shape, call.prefix.device
    warps, blocks_each, registers = (8, 1, 168) if 2 * hidden > MOST_COLUMNS.value else (4, 2, 128)
    # A slot fewer starves the mixer, and each slot more makes the memory about 1% slower on tokens of few rows.
    depth = 5 if call.addend is None or call.premixed is not None else 6
    grid = (min(tokens, describe(device).processors * blocks_each),)
    options = {"HIDDEN": hidden, "WARPS": warps, "DEPTH": depth, "num_warps": 4, "maxnreg": registers}
    run(mix_kernel, grid, device, *operands(call), tokens, **options)
