"""The narrow kernel's group of four warps, which takes each job through its parts, leaves and steps."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from plait.core.hopper.primitives import (
    accumulator,
    fresh,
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
from plait.softmax.hopper.jobs import Job, in_slot
from plait.softmax.hopper.leaves import add_leaf, close_fold, scaled, weigh_leaf
from plait.softmax.hopper.online import NO_SCORE, capped, finish_rows, gain, raise_top, seen_by_rows, weigh_rows
from plait.softmax.hopper.relay import Relay, Sums, resume_sums, yield_sums
from plait.softmax.hopper.rings import (
    Rings,
    acquire,
    await_job,
    is_spoiled,
    read_entry,
    read_job,
    release,
)
from plait.softmax.hopper.segments import LEAF_STEPS, PART_STEPS, RESUMES, YIELDS
from plait.softmax.hopper.strips import STRIP_SIZE, add_scores, add_values, over_keys, store_rows


class Turn(NamedTuple):
    """What the group holds throughout a job."""

    job: Job
    count: gl.tensor  # of the jobs before it
    done: gl.tensor  # their steps
    q_slot: gl.tensor
    weights: gl.shared_memory_descriptor
    exchange: gl.shared_memory_descriptor
    scale: gl.tensor
    v_scale: gl.tensor


@gluon.jit
def _own_rows(F: gl.constexpr) -> gl.tensor:
    return fresh(gl.arange(0, F.rows, gl.SliceLayout(0, accumulator(F.rows))))


@gluon.jit
def _no_sums(BY_KEY: gl.constexpr, F: gl.constexpr) -> Sums:
    top = gl.full([F.rows], NO_SCORE, gl.float32, gl.SliceLayout(0, accumulator(F.rows)))
    mixes: gl.tuple = ()
    for _ in gl.static_range(F.value_dim // STRIP_SIZE):
        mixes += (zero_product(STRIP_SIZE, F.rows),)
    return Sums(top, zero_product(STRIP_SIZE, F.rows) if BY_KEY else gl.zeros_like(top), mixes)


@gluon.jit
def _rescale(mixes: gl.tuple, kept: gl.tensor) -> gl.tuple:
    rescaled: gl.tuple = ()
    for strip in gl.static_range(len(mixes)):
        rescaled += (mixes[strip] * kept[None, :],)
    return rescaled


@gluon.jit
def _add_step(
    sums: Sums, begun: gl.tensor, rings: Rings, turn: Turn, step: gl.tensor, scoring: Scoring, F: gl.constexpr
) -> Sums:
    job, q_slot, shared_weights, done = turn.job, turn.q_slot, turn.weights, turn.done + step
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
        first, end = seen_by_rows(read_job(rings.jobs, turn.count), _own_rows(F), scoring, F)
        scores = gl.where((keys >= first[None, :]) & (keys < end[None, :]), scores, -float("inf"))
    top, kept = raise_top(sums.top, over_keys(scores, turn.exchange, True) * to_base_2)
    weights = gl.exp2(scores * to_base_2[None, :] - top[None, :])
    shared_weights.store(weights.to(shared_weights.dtype))
    fence_async_shared()
    if F.keys > STRIP_SIZE:
        weights = relabel(gl.sum(weights.reshape([F.keys // STRIP_SIZE, STRIP_SIZE, F.rows]), 0), accumulator(F.rows))
    totals, mixes = gl.fma(sums.totals, kept[None, :], weights), sums.mixes
    if begun & (gl.min(kept, 0) < 1):
        mixes = _rescale(mixes, kept)
    sync_warps()
    return Sums(top, totals, add_values(mixes, rings.v, done, shared_weights, F))


@gluon.jit
def _fold(sums: Sums, mixes: gl.tuple, log: gl.tensor, factor: gl.tensor) -> Sums:
    top, total, kept, weight = weigh_leaf(sums.top, sums.totals, log)
    folded: gl.tuple = ()
    for strip in gl.static_range(len(mixes)):
        folded += (add_leaf(sums.mixes[strip], kept[None, :], scaled(mixes[strip], factor[None, :]), weight[None, :]),)
    return Sums(top, total, folded)


@gluon.jit
def _weigh(sums: Sums, with_sinks: gl.tensor, turn: Turn, scoring: Scoring, F: gl.constexpr) -> gl.tuple:
    total = over_keys(sums.totals, turn.exchange, False)
    return weigh_rows(turn.job, _own_rows(F), sums.top, total, with_sinks, turn.v_scale, scoring, F)


@gluon.jit
def _attend_part(
    rings: Rings,
    turn: Turn,
    first_step: gl.tensor,
    end_step: gl.tensor,
    later: gl.tensor,
    relay: Relay,
    scoring: Scoring,
    results: Results,
    F: gl.constexpr,
) -> None:
    """The job's part that is so many `later` than its first."""
    FOLDS: gl.constexpr = F.folded_rows >= F.rows
    count = turn.count
    sums, with_sinks = _no_sums(not FOLDS, F), turn.job.part + later == 0
    if F.segmented and read_entry(rings.jobs, count, RESUMES) != 0:
        sums = resume_sums(relay, not FOLDS, read_job(rings.jobs, count), F)
        with_sinks &= not FOLDS  # the first leaf has had them

    if FOLDS:
        step, size = first_step, uniform(read_entry(rings.jobs, count, LEAF_STEPS))
        while step < end_step:
            leaf, leaf_first = _no_sums(True, F), step
            while step < gl.minimum(leaf_first + size, end_step):
                leaf = _add_step(leaf, step > leaf_first, rings, turn, step, scoring, F)
                step += 1
            log, factor = _weigh(leaf, with_sinks, turn, scoring, F)
            sums, with_sinks = _fold(sums, leaf.mixes, log, factor), False
    else:
        for step in range(first_step, end_step):
            sums = _add_step(sums, (step > first_step) | F.segmented, rings, turn, step, scoring, F)

    if not F.segmented or end_step == turn.job.steps:
        release(rings.q, count)
    job, rows, spoiled = read_job(rings.jobs, count), _own_rows(F), is_spoiled(rings, count)
    job = in_slot(job, job.slot + later)
    if F.segmented and read_entry(rings.jobs, count, YIELDS) != 0:
        yield_sums(relay, Sums(sums.top, gl.where(spoiled, float("nan"), sums.totals), sums.mixes), job, F)
    else:
        if FOLDS:
            log, factor = close_fold(sums.top, sums.totals)
        else:
            log, factor = _weigh(sums, with_sinks, turn, scoring, F)
        store_rows(sums.mixes, finish_rows(job, rows, log, factor, spoiled, results, F), job, rows, results, F)


@gluon.jit
def attend(rings: Rings, relay: Relay, scoring: Scoring, results: Results, F: gl.constexpr) -> None:
    BY_ROW: gl.constexpr = gl.SliceLayout(0, accumulator(F.rows))
    DTYPE: gl.constexpr = gl.float16 if F.fp8 else rings.q.memory.dtype
    shared_weights = gl.allocate_shared_memory(DTYPE, [F.rows, F.keys], swizzled(F.keys)).permute((1, 0))
    exchange = gl.allocate_shared_memory(gl.float32, [F.rows, 4], unswizzled(2)).permute((1, 0))
    count, done = 0, 0
    while await_job(rings.jobs, count) > 0:
        job = read_job(rings.jobs, count)
        q_slot, scale = acquire(rings.q, count), gl.full([F.rows], scoring.scale, gl.float32, BY_ROW)
        if F.fp8:
            scale *= gl.convert_layout(halve_queries(rings.q, q_slot, scoring, job, True, F), BY_ROW)
        turn = Turn(job, count, done, q_slot, shared_weights, exchange, scale, cache_scale(scoring.v_scale, job))
        if not F.segmented:
            _attend_part(rings, turn, 0, job.steps, 0, relay, scoring, results, F)
        else:
            step, later, size = 0, 0, uniform(read_entry(rings.jobs, count, PART_STEPS))
            while step < job.steps:
                _attend_part(rings, turn, step, gl.minimum(step + size, job.steps), later, relay, scoring, results, F)
                step, later = uniform(step + size), uniform(later + 1)
        release(rings.jobs, count)
        count, done = uniform(count + 1), uniform(done + job.steps)
