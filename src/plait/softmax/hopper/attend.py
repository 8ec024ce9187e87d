"""The narrow kernel's group of four warps that multiplies. It takes each job through its steps."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from plait.core.hopper.primitives import (
    accumulator,
    relabel,
    row_index,
    swizzled,
    sync_warps,
    uniform,
    unswizzled,
    zero_product,
)
from plait.softmax.hopper.forms import Results, Scoring
from plait.softmax.hopper.fp8 import as_halves, cache_scale, halve_queries
from plait.softmax.hopper.handover import hand_over
from plait.softmax.hopper.jobs import Job
from plait.softmax.hopper.leaves import NO_SCORE
from plait.softmax.hopper.online import capped, gain, raise_top, seen_by_rows, weigh_rows
from plait.softmax.hopper.rings import Ring, Rings, acquire, await_job, is_spoiled, read_entry, read_job, release
from plait.softmax.hopper.segments import LEAF_STEPS
from plait.softmax.hopper.strips import (
    STRIP_SIZE,
    Result,
    add_scores,
    add_values,
    no_result,
    over_keys,
    own_rows,
    store_rows,
)


class Sums(NamedTuple):
    """An unfinished softmax, transposed."""

    top: gl.tensor
    totals: gl.tensor  # of each row, or a strip that sums to them
    mixes: gl.tuple


class Desk(NamedTuple):
    """The group's own shared memory."""

    weights: gl.shared_memory_descriptor
    exchange: gl.shared_memory_descriptor


class Turn(NamedTuple):
    """What the group holds throughout a job."""

    job: Job
    count: gl.tensor  # of the jobs before it
    done: gl.tensor  # their steps
    q_slot: gl.tensor
    desk: Desk
    scale: gl.tensor


@gluon.jit
def make_desk(rings: Rings, F: gl.constexpr) -> Desk:
    DTYPE: gl.constexpr = gl.float16 if F.fp8 else rings.q.memory.dtype
    weights = gl.allocate_shared_memory(DTYPE, [F.rows, F.keys], swizzled(F.keys)).permute((1, 0))
    return Desk(weights, gl.allocate_shared_memory(gl.float32, [F.rows, 4], unswizzled(2)).permute((1, 0)))


@gluon.jit
def begin_turn(rings: Rings, desk: Desk, count: gl.tensor, done: gl.tensor, scoring: Scoring, F: gl.constexpr) -> Turn:
    BY_ROW: gl.constexpr = gl.SliceLayout(0, accumulator(F.rows))
    job = read_job(rings.jobs, count)
    q_slot, scale = acquire(rings.q, count), gl.full([F.rows], scoring.scale, gl.float32, BY_ROW)
    if F.fp8:
        scale *= gl.convert_layout(halve_queries(rings.q, q_slot, scoring, job, True, F), BY_ROW)
    return Turn(job, count, done, q_slot, desk, scale)


@gluon.jit
def _rescale(mixes: gl.tuple, kept: gl.tensor) -> gl.tuple:
    rescaled: gl.tuple = ()
    for strip in gl.static_range(len(mixes)):
        rescaled += (mixes[strip] * kept[None, :],)
    return rescaled


@gluon.jit
def _add_step(
    sums: Sums,
    rings: Rings,
    turn: Turn,
    step: gl.tensor,
    first_step: gl.tensor,
    end_step: gl.tensor,
    scoring: Scoring,
    F: gl.constexpr,
) -> Sums:
    job, q_slot, shared_weights, done = turn.job, turn.q_slot, turn.desk.weights, turn.done + step
    STRIPS: gl.constexpr = F.value_dim // F.pieces // STRIP_SIZE
    queries, to_base_2 = as_halves(rings.q) if F.fp8 else rings.q, gain(turn.scale, scoring)
    scores = add_scores(zero_product(F.keys, F.rows), rings.k, acquire(rings.k, done), queries, q_slot, 0, F)
    release(rings.k, done)
    for piece in gl.static_range(F.pieces * F.latent):
        slot = acquire(rings.v, done * F.pieces + piece)
        scores = add_scores(scores, rings.v, slot, queries, q_slot, F.dim // STRIP_SIZE + piece * STRIPS, F)
    scores, key = capped(scores, turn.scale[None, :], scoring), job.key + step * F.keys
    if (key < job.clear_first) | (key + F.keys > job.clear_end):
        keys = key + row_index(F.keys, accumulator(F.rows))
        first, end = seen_by_rows(read_job(rings.jobs, turn.count), own_rows(accumulator(F.rows), F), scoring, F)
        scores = gl.where((keys >= first[None, :]) & (keys < end[None, :]), scores, -float("inf"))
    top, kept = raise_top(sums.top, over_keys(scores, turn.desk.exchange, True) * to_base_2)
    weights = gl.exp2(scores * to_base_2[None, :] - top[None, :])
    shared_weights.store(weights.to(shared_weights.dtype))
    fence_async_shared()
    if F.keys > STRIP_SIZE:
        weights = relabel(gl.sum(weights.reshape([F.keys // STRIP_SIZE, STRIP_SIZE, F.rows]), 0), accumulator(F.rows))
    totals, mixes = gl.fma(sums.totals, kept[None, :], weights), sums.mixes
    if (step > first_step) & (gl.min(kept, 0) < 1):
        mixes = _rescale(mixes, kept)
    sync_warps()
    frees = step + 1 < end_step if F.folder else True  # see `handover`
    return Sums(top, totals, add_values(mixes, rings.v, done, shared_weights, frees, F))


@gluon.jit
def sum_steps(
    rings: Rings, turn: Turn, first_step: gl.tensor, end_step: gl.tensor, scoring: Scoring, F: gl.constexpr
) -> Sums:
    nothing = no_result(accumulator(F.rows), F)
    sums = Sums(gl.full_like(nothing.log, NO_SCORE), zero_product(STRIP_SIZE, F.rows), nothing.mixes)
    for step in range(first_step, end_step):
        sums = _add_step(sums, rings, turn, step, first_step, end_step, scoring, F)
    if not F.segmented or end_step == turn.job.steps:
        release(rings.q, turn.count)
    return Sums(sums.top, over_keys(sums.totals, turn.desk.exchange, False), sums.mixes)


@gluon.jit
def attend(rings: Rings, scoring: Scoring, results: Results, F: gl.constexpr) -> None:
    """For a form without segments."""
    desk, count, done = make_desk(rings, F), 0, 0
    while await_job(rings.jobs, count) > 0:
        turn = begin_turn(rings, desk, count, done, scoring, F)
        v_scale = cache_scale(scoring.v_scale, turn.job)
        sums = sum_steps(rings, turn, 0, turn.job.steps, scoring, F)
        job, rows, spoiled = read_job(rings.jobs, count), own_rows(accumulator(F.rows), F), is_spoiled(rings, count)
        log, factor = weigh_rows(job, rows, sums.top, sums.totals, job.part == 0, v_scale, scoring, F)
        store_rows(Result(log, sums.mixes), factor, spoiled, job, rows, results, F)
        release(rings.jobs, count)
        count, done = uniform(count + 1), uniform(done + turn.job.steps)


@gluon.jit
def attend_for_folder(rings: Rings, notes: Ring, scoring: Scoring, F: gl.constexpr) -> None:
    desk, count, done, leaves = make_desk(rings, F), 0, 0, 0
    while await_job(rings.jobs, count) > 0:
        turn, step = begin_turn(rings, desk, count, done, scoring, F), 0
        while step < turn.job.steps:
            end = uniform(gl.minimum(step + read_entry(rings.jobs, count, LEAF_STEPS), turn.job.steps))
            leaf = sum_steps(rings, turn, step, end, scoring, F)
            hand_over(leaf.top, leaf.totals, leaf.mixes, rings.v, done + end - 1, notes, leaves, F)
            step, leaves = end, uniform(leaves + 1)
        release(rings.jobs, count)
        count, done = uniform(count + 1), uniform(done + step)
