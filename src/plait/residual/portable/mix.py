"""Attention residuals in one pass: a program streams one token's rows through an online softmax.

The floor is nvb + 2 rows of traffic a token. The next rows are always in flight while the current ones are reduced.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.backend import is_batch_invariant
from plait.core.portable.launch import describe, follow_previous_kernel, kernel, padded, run
from plait.core.portable.numerics import exp, narrow, widen
from plait.core.portable.views import fetch, load, store, within
from plait.residual.calls import ResidualCall
from plait.residual.portable.operands import Results, Sources, Weights, frozen_row, operands

_MAX_HIDDEN = 65536


@triton.jit
def _score(rows: tl.tensor, weight: tl.tensor, scale: tl.tensor, eps: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    products, squares = tl.split(tl.sum(tl.join(rows * widen(weight), rows * rows), 1))
    return products * scale * tl.rsqrt(squares / HIDDEN + eps)


@triton.jit
def _absorb(mix: tl.tensor, top: tl.tensor, total: tl.tensor, rows: tl.tensor, scores: tl.tensor) -> tl.tuple:
    """One step of the online softmax: `mix` sums exp(score - top) * row so far, and `total` the weights."""
    new_top = tl.maximum(top, tl.max(scores))
    shares, kept = exp(scores - new_top), exp(top - new_top)
    mix = mix * kept + tl.sum(rows * shares[:, None], 0, keep_dims=True)
    return mix, new_top, total * kept + tl.sum(shares)


@triton.jit
def _summed_prefix(sources: Sources, cells: tl.tuple, inside: tl.tensor) -> tl.tensor:
    own = fetch(sources.prefix, cells, inside)
    if len(sources.summands) > 0:
        others = load(sources.summands[0], cells, inside)
        for index in tl.static_range(1, len(sources.summands)):
            others += load(sources.summands[index], cells, inside)
        own = narrow(others + widen(own), own.dtype)
    return own


@kernel
def _mix_kernel(
    sources: Sources,
    weights: Weights,
    results: Results,
    count: int,
    written_row: int,
    scale: float,
    eps: float,
    norm_eps: float,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    columns, rows = tl.arange(0, BLOCK)[None, :], tl.arange(0, ROWS)
    inside = within(columns, HIDDEN)
    follow_previous_kernel()

    own = _summed_prefix(sources, (token, columns), inside)
    if sources.addend is not None:
        extra = fetch(sources.addend, (token, columns), inside)
    weight = fetch(weights.score, (columns,), inside)
    if weights.factor is not None:
        weight = widen(weight) * load(weights.factor, (columns,), inside)
    mix, top, total = tl.zeros([1, BLOCK], tl.float32), -float("inf"), 0.0
    for first in tl.range(0, count, ROWS, num_stages=STAGES):
        live = first + rows < count
        starts = frozen_row(sources.frozen, token, (first + rows)[:, None])
        cells = starts + columns.to(tl.int64) * sources.frozen[0].strides[2]
        frozen = widen(tl.load(cells, live[:, None] & inside, other=0))
        if weights.premixed_score is None:
            scores = _score(frozen, weight, scale, eps, HIDDEN)
        else:
            scores = load(weights.premixed_score, (token,), None)
        if results.scores is not None:
            store(results.scores, (first + rows, token), scores, live)
        mix, top, total = _absorb(mix, top, total, frozen, tl.where(live, scores, -float("inf")))

    if weights.norm is not None:
        gain = fetch(weights.norm, (columns,), inside)
    if sources.addend is not None:
        own = narrow(widen(own) + widen(extra), own.dtype)
    own_score = _score(widen(own), weight, scale, eps, HIDDEN)
    mix, top, total = _absorb(mix, top, total, widen(own), own_score)
    tl.debug_barrier()  # an output may be the prefix, and in a narrow row several warps read the same element
    if results.scores is not None:
        store(results.scores, (count, token), tl.sum(own_score), None)
    if results.prefix is not None:
        store(results.prefix, (token, columns), own, inside)
    if written_row >= 0:
        store(results.bank, (token, written_row, columns), own, inside)
    mix *= 1.0 / total
    if weights.norm is not None:
        mix *= tl.rsqrt(tl.sum(tl.sum(mix * mix, 1)) / HIDDEN + norm_eps) * widen(gain)
    for index in tl.static_range(len(results.outs)):
        store(results.outs[index], (token, columns), mix, inside)


class Tiles(NamedTuple):
    rows: int
    warps: int
    stages: int


def choose_tiles(call: ResidualCall) -> Tiles:
    (tokens, hidden), gpu = call.prefix.shape, describe(call.prefix.device)
    block = padded(hidden)
    # With one token at most for a processor, latency rules. But rows and warps set the order of the sums.
    if tokens <= gpu.processors and block <= 8192 and not is_batch_invariant():
        rows, warps = 2, min(max(1, block // 512), 8)
    else:
        rows, warps = 1, min(max(1, block // 2048), 16)
    buffers = (gpu.shared_memory - 1024) // (rows * block * call.prefix.element_size())
    return Tiles(rows, warps, 1 + min(2, buffers))


def why_not(call: ResidualCall) -> str | None:
    if call.prefix.shape[1] > _MAX_HIDDEN:
        return f"the hidden size {call.prefix.shape[1]} is above the kernel's {_MAX_HIDDEN}"
    return None


def launch(call: ResidualCall) -> None:
    tokens, hidden = call.prefix.shape
    tiles = choose_tiles(call)
    run(
        _mix_kernel,
        (tokens if hidden else 0,),
        call.prefix.device,
        *operands(call),
        HIDDEN=hidden,
        BLOCK=padded(hidden),
        ROWS=tiles.rows,
        num_warps=tiles.warps,
        STAGES=tiles.stages,
    )
