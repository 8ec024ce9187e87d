"""The narrow kernel's scorer: a group of four warps that turns each step's keys into weights."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import accumulator, fresh, relabel, row_index, uniform, unswizzled, zero_product
from plait.softmax.hopper.forms import Scoring
from plait.softmax.hopper.fp8 import as_halves, halve_queries
from plait.softmax.hopper.handover import Handover, end_of_leaf, post_totals, post_weights
from plait.softmax.hopper.jobs import Job
from plait.softmax.hopper.leaves import NO_SCORE
from plait.softmax.hopper.online import capped, gain, raise_top, seen_by_rows
from plait.softmax.hopper.rings import Rings, acquire, await_job, read_job, release
from plait.softmax.hopper.strips import STRIP_SIZE, add_scores


class Turn(NamedTuple):
    """What the scorer holds throughout a job."""

    job: Job
    count: gl.tensor  # of the jobs before it
    done: gl.tensor  # their steps
    q_slot: gl.tensor
    scale: gl.tensor


@gluon.jit
def _score_step(rings: Rings, turn: Turn, step: gl.tensor, scoring: Scoring, F: gl.constexpr) -> gl.tensor:
    STRIPS: gl.constexpr = F.value_dim // F.pieces // STRIP_SIZE
    job, q_slot, done, queries = turn.job, turn.q_slot, turn.done + step, as_halves(rings.q) if F.fp8 else rings.q
    scores = add_scores(zero_product(F.keys, F.rows), rings.k, acquire(rings.k, done), queries, q_slot, 0, F)
    release(rings.k, done)
    for piece in gl.static_range(F.pieces * F.latent):
        slot = acquire(rings.v, done * F.pieces + piece)
        scores = add_scores(scores, rings.v, slot, queries, q_slot, F.dim // STRIP_SIZE + piece * STRIPS, F)
    scores, key = capped(scores, turn.scale[None, :], scoring), job.key + step * F.keys
    if (key < job.clear_first) | (key + F.keys > job.clear_end):
        keys = key + row_index(F.keys, accumulator(F.rows))
        rows = fresh(gl.arange(0, F.rows, gl.SliceLayout(0, accumulator(F.rows))))
        first, end = seen_by_rows(read_job(rings.jobs, turn.count), rows, scoring, F)
        scores = gl.where((keys >= first[None, :]) & (keys < end[None, :]), scores, -float("inf"))
    return scores


@gluon.jit
def _by_warp(x: gl.tensor) -> gl.tensor:
    """[strips, warps, keys, rows]"""
    return x.reshape([x.shape[0] // STRIP_SIZE, 4, 16, x.shape[1]])


@gluon.constexpr_function
def _of_all_warps(rows: int) -> gl.DistributedLinearLayout:
    """Of [warps, rows], where a thread has every warp's number for its own rows."""
    registers = [[1, 0], [2, 0]] + [[0, row] for row in (1, 8, 16) if row < rows]
    return gl.DistributedLinearLayout(registers, [[0, 2], [0, 4], [0, 0], [0, 0], [0, 0]], [[0, 0]] * 2, [], [4, rows])


@gluon.jit
def _highest(scores: gl.tensor, exchange: gl.shared_memory_descriptor) -> gl.tensor:
    """Of each row, in one trip through shared memory. Triton's reductions take two."""
    ROWS: gl.constexpr = scores.shape[1]
    exchange.store(gl.max(gl.max(_by_warp(scores), 0), 1))
    return relabel(gl.max(exchange.load(_of_all_warps(ROWS)), 0), gl.SliceLayout(0, accumulator(ROWS)))


@gluon.jit
def score_jobs(rings: Rings, handover: Handover, scoring: Scoring, F: gl.constexpr) -> None:
    BY_ROW: gl.constexpr = gl.SliceLayout(0, accumulator(F.rows))
    exchange = gl.allocate_shared_memory(gl.float32, [F.rows, 4], unswizzled(2)).permute((1, 0))
    count, done, leaves = 0, 0, 0
    while await_job(rings.jobs, count) > 0:
        job = read_job(rings.jobs, count)
        q_slot, scale = acquire(rings.q, count), gl.full([F.rows], scoring.scale, gl.float32, BY_ROW)
        if F.fp8:
            scale *= gl.convert_layout(halve_queries(rings.q, q_slot, scoring, job, True, F), BY_ROW)
        turn, to_base_2, first = Turn(job, count, done, q_slot, scale), gain(scale, scoring), 0
        while first < job.steps:
            end = end_of_leaf(rings.jobs, count, first, job.steps, F)
            top, totals = gl.full([F.rows], NO_SCORE, gl.float32, BY_ROW), zero_product(STRIP_SIZE, F.rows)
            for step in range(first, end):
                scores = _score_step(rings, turn, step, scoring, F)
                top, kept = raise_top(top, _highest(scores, exchange) * to_base_2)
                weights = gl.exp2(scores * to_base_2[None, :] - top[None, :])
                post_weights(handover, done + step, weights, kept)
                if F.keys > STRIP_SIZE:
                    strips = weights.reshape([F.keys // STRIP_SIZE, STRIP_SIZE, F.rows])
                    weights = relabel(gl.sum(strips, 0), accumulator(F.rows))
                totals = gl.fma(totals, kept[None, :], weights)
            if end == job.steps:
                release(rings.q, count)
            post_totals(handover, leaves, top, gl.sum(gl.sum(_by_warp(totals), 0), 1))
            first, leaves = end, uniform(leaves + 1)
        release(rings.jobs, count)
        count, done = uniform(count + 1), uniform(done + job.steps)
