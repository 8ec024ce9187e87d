"""Attention residuals in one pass on Hopper.

    s_j = (x_j . w) / rms(x_j)        m = sum_j softmax(s)_j x_j        out = m / rms(m) * gain

The floor is nvb + 2 rows of traffic a token. Blocks stay, and take tokens in turn. Their rows arrive through a ring
(`queue.py`) that runs ahead across tokens, while w and m stay in registers. A step of the online softmax takes two
rows, since its sums across the block cost more than a row's arithmetic.

Nothing about a token's arithmetic depends on the batch, so its bits never do.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import kernel, reciprocal
from plait.core.portable.launch import ceil_div, describe, follow_previous_kernel, padded, run
from plait.core.portable.numerics import LN_2, LOG2_E
from plait.core.portable.views import at
from plait.residual.calls import ResidualCall
from plait.residual.hopper.queue import Cursor, allocate_ring, first_cursor, prefetch_token, read_oldest, refill
from plait.residual.hopper.rows import (
    WARP_COLUMNS,
    added,
    load_weight,
    multiplied,
    narrowed,
    prefetch_weight,
    scaled,
    store_row,
    widened,
)
from plait.residual.hopper.sums import block_sums, thread_dot
from plait.residual.portable.operands import Results, Sources, Weights, operands

_MOST_WARPS = 8
_ALIGNMENT = 16  # Triton knows that a stride is aligned only if it is a multiple of this many elements
_DEPTH = 6  # rows in the ring. With 5, steps of two rows and an addend run out of them


class Stream(NamedTuple):
    """What stays the same for all of a block's tokens."""

    ring: gl.shared_memory_descriptor
    sources: Sources
    tokens: gl.tensor
    count: gl.tensor
    weight: gl.tuple
    scale: gl.tensor  # in base 2, like all scores here
    eps: gl.tensor


class Softmax(NamedTuple):
    mix: gl.tuple  # the sum of 2^(score - top) * row so far
    top: gl.tensor
    total: gl.tensor  # and of those factors


@gluon.jit
def _refill(stream: Stream, cursor: Cursor, ROWS: gl.constexpr, HIDDEN: gl.constexpr) -> Cursor:
    for _ in gl.static_range(ROWS):
        cursor = refill(stream.ring, cursor, stream.sources, stream.tokens, stream.count, HIDDEN)
    return cursor


@gluon.jit
def _score(stream: Stream, rows: gl.tuple, HIDDEN: gl.constexpr) -> gl.tuple:
    parts: gl.tuple = ()
    for row in gl.static_range(len(rows)):
        parts += (thread_dot(rows[row], stream.weight), thread_dot(rows[row], rows[row]))
    sums = block_sums(parts)
    scores: gl.tuple = ()
    for row in gl.static_range(len(rows)):
        scores += (sums[2 * row] * stream.scale * gl.rsqrt(sums[2 * row + 1] * (1 / HIDDEN) + stream.eps),)
    return scores


@gluon.jit
def _absorb(softmax: Softmax, rows: gl.tuple, scores: gl.tuple) -> Softmax:
    top = softmax.top
    for row in gl.static_range(len(rows)):
        top = gl.maximum(top, scores[row])
    kept = gl.exp2(softmax.top - top)
    mix, total = scaled(softmax.mix, kept), softmax.total * kept
    for row in gl.static_range(len(rows)):
        share = gl.exp2(scores[row] - top)
        mix, total = added(scaled(rows[row], share), mix), total + share
    return Softmax(mix, top, total)


@gluon.jit
def _report(results: Results, token: gl.tensor, first_row: gl.tensor, scores: gl.tuple) -> None:
    if results.scores is not None:
        for row in gl.static_range(len(scores)):
            gl.store(at(results.scores, (first_row + row, token)), scores[row] * LN_2)


@gluon.jit
def _sum_summands(stream: Stream, cursor: Cursor, HIDDEN: gl.constexpr) -> gl.tuple:
    total = ()
    for index in gl.static_range(len(stream.sources.summands)):
        row = widened(read_oldest(stream.ring, cursor, 1, HIDDEN)[0])
        cursor = _refill(stream, cursor, 1, HIDDEN)
        if index == 0:
            total = row
        else:
            total = added(total, row)
    return total, cursor


@gluon.jit
def _first_step(
    stream: Stream,
    cursor: Cursor,
    results: Results,
    token: gl.tensor,
    written_row: gl.tensor,
    summed: gl.tuple,
    given: gl.tuple,
    FROZEN: gl.constexpr,
    HIDDEN: gl.constexpr,
) -> gl.tuple:
    """Takes the prefix, and the first FROZEN rows. Their scores are `given`, unless that is empty."""
    LIVE: gl.constexpr = 1 if stream.sources.addend is None else 2
    rows = read_oldest(stream.ring, cursor, LIVE + FROZEN, HIDDEN)
    own = rows[0]
    if len(summed) > 0:
        own = narrowed(added(summed, widened(own)), stream.ring.dtype)
    if LIVE == 2:
        own = added(own, rows[1])
    mixed: gl.tuple = [widened(row) for row in (own,) + rows[LIVE:]]
    scores = _score(stream, mixed[: len(mixed) - len(given)], HIDDEN) + given
    cursor = _refill(stream, cursor, LIVE + FROZEN, HIDDEN)
    if results.prefix is not None:
        store_row(results.prefix, (token,), own, HIDDEN)
    if written_row >= 0:
        store_row(results.bank, (token, written_row), own, HIDDEN)
    _report(results, token, stream.count, scores[:1])
    _report(results, token, 0, scores[1:])
    return _absorb(Softmax(mixed[0], scores[0], gl.to_tensor(1.0)), mixed[1:], scores[1:]), cursor


@gluon.jit
def _finish(
    softmax: Softmax, gain: gl.tuple, results: Results, token: gl.tensor, norm_eps: gl.tensor, HIDDEN: gl.constexpr
) -> None:
    if len(gain) == 0:
        out = scaled(softmax.mix, reciprocal(softmax.total))
    else:
        out = multiplied(softmax.mix, widened(gain))
        (squares,) = block_sums((thread_dot(softmax.mix, softmax.mix),))
        out = scaled(out, gl.rsqrt(squares * (1 / HIDDEN) + norm_eps * softmax.total * softmax.total))
    out = narrowed(out, results.outs[0].base.dtype.element_ty)
    for index in gl.static_range(len(results.outs)):
        store_row(results.outs[index], (token,), out, HIDDEN)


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
    DEPTH: gl.constexpr,
) -> None:
    ring, cursor = allocate_ring(sources.prefix.base.dtype.element_ty, DEPTH, HIDDEN), first_cursor(sources)
    # With about a token for each block, latency rules. In a larger batch, hints would slow the stream.
    hurried = tokens <= 3 * gl.num_programs(0) // 2
    if hurried:
        if len(sources.summands) == 0:  # L2 does not hold another GPU's memory
            prefetch_token(sources, count, HIDDEN)
        prefetch_weight(weights.score, HIDDEN)
        prefetch_weight(weights.factor, HIDDEN)
        prefetch_weight(weights.norm, HIDDEN)
    follow_previous_kernel()

    weight, factor = load_weight(weights.score, True, HIDDEN), load_weight(weights.factor, True, HIDDEN)
    for _slot in range(DEPTH):
        cursor = refill(ring, cursor, sources, tokens, count, HIDDEN)
    # Loaded here, the gain holds up the first step. Loaded for each token, it waits behind the ring's copies.
    held_gain = load_weight(weights.norm, ~hurried, HIDDEN)
    weight = widened(weight)
    if weights.factor is not None:
        weight = multiplied(weight, widened(factor))
    stream = Stream(ring, sources, tokens, count, weight, scale * LOG2_E, eps)
    if weights.premixed_score is not None:
        coming_score = gl.load(at(weights.premixed_score, (gl.program_id(0),)))

    for token in range(gl.program_id(0), tokens, gl.num_programs(0)):
        summed, cursor = _sum_summands(stream, cursor, HIDDEN)
        if weights.premixed_score is not None:
            given, coming = (coming_score * LOG2_E,), token + gl.num_programs(0)
            coming_score = gl.load(at(weights.premixed_score, (coming,)), coming < tokens)
            softmax, cursor = _first_step(stream, cursor, results, token, written_row, summed, given, 1, HIDDEN)
        else:
            if count % 2 == 1:
                softmax, cursor = _first_step(stream, cursor, results, token, written_row, summed, (), 1, HIDDEN)
            else:
                softmax, cursor = _first_step(stream, cursor, results, token, written_row, summed, (), 0, HIDDEN)
            for first_row in range(count % 2, count, 2):
                pair = [widened(row) for row in read_oldest(ring, cursor, 2, HIDDEN)]
                scores = _score(stream, pair, HIDDEN)
                cursor = _refill(stream, cursor, 2, HIDDEN)
                _report(results, token, first_row, scores)
                softmax = _absorb(softmax, pair, scores)
        gain = added(held_gain, load_weight(weights.norm, hurried, HIDDEN))
        _finish(softmax, gain, results, token, norm_eps, HIDDEN)


def why_not(call: ResidualCall) -> str | None:
    hidden, most = call.prefix.shape[1], _MOST_WARPS * WARP_COLUMNS.value
    if call.prefix.dtype not in (torch.bfloat16, torch.float16):
        return f"the kernel takes bfloat16 and float16, not {call.prefix.dtype}"
    if hidden % _ALIGNMENT or hidden > most:
        return f"the kernel takes hidden sizes that are multiples of {_ALIGNMENT} up to {most}, not {hidden}"
    for x in (call.prefix, call.addend, *call.summands, *call.frozen()[0]):
        if x is not None and (x.stride(-1) != 1 or any(size % _ALIGNMENT for size in (x.data_ptr(), *x.stride()[:-1]))):
            return f"the kernel takes contiguous rows that start at multiples of {_ALIGNMENT} elements"
    return None


def launch(call: ResidualCall) -> None:
    (tokens, hidden), device = call.prefix.shape, call.prefix.device
    warps = padded(ceil_div(hidden, WARP_COLUMNS.value))
    # A premixed row needs no sums, which leaves registers for twice the blocks. They are 2% faster.
    crowd, options = (1, {}) if call.premixed is None else (2, {"maxnreg": 128})
    blocks = min(tokens, describe(device).processors * crowd * _MOST_WARPS // warps)
    run(mix_kernel, (blocks,), device, *operands(call), tokens, HIDDEN=hidden, DEPTH=_DEPTH, num_warps=warps, **options)
