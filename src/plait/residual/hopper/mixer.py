"""The warps that take a block's tokens through an online softmax, with the weights and the mix in registers.

A step takes two rows, since its sums across the block cost more than a row's arithmetic.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import reciprocal, sync_warps
from plait.core.portable.launch import follow_previous_kernel
from plait.core.portable.numerics import LN_2, LOG2_E
from plait.core.portable.views import at
from plait.residual.hopper.queue import Cursor, Ring, first_cursor, read_rows, release_rows
from plait.residual.hopper.rows import added, load_weight, multiplied, narrowed, scaled, store_row, widened
from plait.residual.hopper.sums import block_sums, thread_dot
from plait.residual.portable.operands import Results, Weights


class Stream(NamedTuple):
    """What stays the same for all of a block's tokens."""

    ring: Ring
    count: gl.tensor
    weight: gl.tuple
    scale: gl.tensor  # in base 2, like all scores here
    eps: gl.tensor


class Softmax(NamedTuple):
    mix: gl.tuple  # the sum of 2^(score - top) * row so far
    top: gl.tensor
    total: gl.tensor  # and of those factors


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
def _sum_summands(stream: Stream, cursor: Cursor, SUMMANDS: gl.constexpr, HIDDEN: gl.constexpr) -> gl.tuple:
    total = ()
    for index in gl.static_range(SUMMANDS):
        row = widened(read_rows(stream.ring, cursor, 1, HIDDEN)[0])
        sync_warps()
        cursor = release_rows(stream.ring, cursor, 1)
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
    LIVE: gl.constexpr,
    FROZEN: gl.constexpr,
    HIDDEN: gl.constexpr,
) -> gl.tuple:
    """Takes the prefix, and the first FROZEN rows. Their scores are `given`, unless that is empty."""
    rows = read_rows(stream.ring, cursor, LIVE + FROZEN, HIDDEN)
    own = rows[0]
    if len(summed) > 0:
        own = narrowed(added(summed, widened(own)), stream.ring.slots.dtype)
    if LIVE == 2:
        own = added(own, rows[1])
    mixed: gl.tuple = [widened(row) for row in (own,) + rows[LIVE:]]
    scores = _score(stream, mixed[: len(mixed) - len(given)], HIDDEN) + given
    cursor = release_rows(stream.ring, cursor, LIVE + FROZEN)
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


@gluon.jit
def mix_tokens(
    ring: Ring,
    weights: Weights,
    results: Results,
    count: gl.tensor,
    written_row: gl.tensor,
    scale: gl.tensor,
    eps: gl.tensor,
    norm_eps: gl.tensor,
    tokens: gl.tensor,
    SUMMANDS: gl.constexpr,
    LIVE: gl.constexpr,
    HIDDEN: gl.constexpr,
) -> None:
    """The mixer's partition. LIVE counts the prefix and the addend."""
    follow_previous_kernel()
    cursor = first_cursor()
    weight, factor = load_weight(weights.score, HIDDEN), load_weight(weights.factor, HIDDEN)
    gain = load_weight(weights.norm, HIDDEN)
    weight = widened(weight)
    if weights.factor is not None:
        weight = multiplied(weight, widened(factor))
    stream = Stream(ring, count, weight, scale * LOG2_E, eps)
    if weights.premixed_score is not None:
        coming_score = gl.load(at(weights.premixed_score, (gl.program_id(0),)))

    for token in range(gl.program_id(0), tokens, gl.num_programs(0)):
        summed, cursor = _sum_summands(stream, cursor, SUMMANDS, HIDDEN)
        if weights.premixed_score is not None:
            given, coming = (coming_score * LOG2_E,), token + gl.num_programs(0)
            coming_score = gl.load(at(weights.premixed_score, (coming,)), coming < tokens)
            softmax, cursor = _first_step(stream, cursor, results, token, written_row, summed, given, LIVE, 1, HIDDEN)
        else:
            if count % 2 == 1:
                softmax, cursor = _first_step(stream, cursor, results, token, written_row, summed, (), LIVE, 1, HIDDEN)
            else:
                softmax, cursor = _first_step(stream, cursor, results, token, written_row, summed, (), LIVE, 0, HIDDEN)
            for first_row in range(count % 2, count, 2):
                pair = [widened(row) for row in read_rows(ring, cursor, 2, HIDDEN)]
                scores = _score(stream, pair, HIDDEN)
                cursor = release_rows(ring, cursor, 2)
                _report(results, token, first_row, scores)
                softmax = _absorb(softmax, pair, scores)
        _finish(softmax, gain, results, token, norm_eps, HIDDEN)
