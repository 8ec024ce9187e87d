"""The narrow kernel's mixer: four warps, or eight for a latent head, that weigh the values, fold leaves and store.

Arithmetic on whole rows is done with a row to each lane, which takes few instructions and few registers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import uniform
from plait.softmax.hopper.forms import Results, Scoring
from plait.softmax.hopper.fp8 import cache_scale
from plait.softmax.hopper.handover import Handover, await_weights, end_of_leaf, take_totals
from plait.softmax.hopper.jobs import in_slot
from plait.softmax.hopper.leaves import add_leaf, scaled, weigh_leaf
from plait.softmax.hopper.online import weigh_rows
from plait.softmax.hopper.relay import Relay, resume_result, yield_result
from plait.softmax.hopper.rings import Rings, await_job, is_spoiled, read_entry, read_job, release
from plait.softmax.hopper.segments import PART_STEPS, RESUMES, YIELDS
from plait.softmax.hopper.strips import Result, add_values, for_strips, lane_rows, no_result, store_rows


class Progress(NamedTuple):
    count: gl.tensor  # of the jobs before this one
    done: gl.tensor  # their steps
    leaves: gl.tensor  # mixed so far
    step: gl.tensor  # of this job


@gluon.jit
def _rescale(mixes: gl.tuple, kept: gl.tensor) -> gl.tuple:
    rescaled: gl.tuple = ()
    for strip in gl.static_range(len(mixes)):
        rescaled += (mixes[strip] * kept[None, :],)
    return rescaled


@gluon.jit
def _mix_leaf(
    rings: Rings, handover: Handover, now: Progress, end: gl.tensor, scoring: Scoring, F: gl.constexpr
) -> gl.tuple:
    """(its result, the factor that this still lacks)"""
    mixes, v_scale = no_result(F).mixes, cache_scale(scoring.v_scale, read_job(rings.jobs, now.count))
    for step in range(now.step, end):
        weights, kept = await_weights(handover, now.done + step, F)
        if (step > now.step) & (gl.min(kept, 0) < 1):
            mixes = _rescale(mixes, kept)
        mixes = add_values(mixes, rings.v, now.done + step, weights, F)
        release(handover.weights, now.done + step)
    top, total = take_totals(handover, now.leaves)
    job = read_job(rings.jobs, now.count)
    with_sinks = job.part + now.step == 0
    if F.segmented:
        with_sinks &= read_entry(rings.jobs, now.count, RESUMES) == 0
    log, factor = weigh_rows(job, lane_rows(F), top, total, with_sinks, v_scale, scoring, F)
    return Result(log, mixes), factor


@gluon.jit
def _normalised(result: Result, factor: gl.tensor) -> Result:
    factor = for_strips(factor)
    mixes: gl.tuple = ()
    for strip in gl.static_range(len(result.mixes)):
        mixes += (scaled(result.mixes[strip], factor),)
    return Result(result.log, mixes)


@gluon.jit
def _fold(earlier: Result, leaf: Result) -> Result:
    log, kept, weight = weigh_leaf(earlier.log, leaf.log)
    kept, weight = for_strips(kept), for_strips(weight)
    mixes: gl.tuple = ()
    for strip in gl.static_range(len(leaf.mixes)):
        mixes += (add_leaf(earlier.mixes[strip], kept, leaf.mixes[strip], weight),)
    return Result(log, mixes)


@gluon.jit
def _mix_parts(
    rings: Rings, handover: Handover, now: Progress, relay: Relay, scoring: Scoring, results: Results, F: gl.constexpr
) -> gl.tensor:
    """A job of a form with segments. Returns the leaves that are then done. A part of one leaf skips every fold."""
    count, step, leaves, later, earlier = now.count, 0, now.leaves, 0, no_result(F)
    steps = read_job(rings.jobs, count).steps
    while step < steps:
        end = end_of_leaf(rings.jobs, count, step, steps, F)
        result, factor = _mix_leaf(rings, handover, Progress(count, now.done, leaves, step), end, scoring, F)
        part_steps = read_entry(rings.jobs, count, PART_STEPS)
        begins = step == later * part_steps
        if (read_entry(rings.jobs, count, RESUMES) != 0) | (not begins):
            if begins:
                earlier = resume_result(relay, read_job(rings.jobs, count), F)
            result = _fold(earlier, _normalised(result, factor))
            factor = gl.where(result.log == -float("inf"), 0.0, 1.0)
        job, ends = read_job(rings.jobs, count), (end == steps) | (end == (later + 1) * part_steps)
        if ends & (read_entry(rings.jobs, count, YIELDS) == 0):
            store_rows(result, factor, is_spoiled(rings, count), in_slot(job, job.slot + later), results, F)
            earlier, later = no_result(F), uniform(later + 1)
        else:
            earlier = _normalised(result, factor)
            if ends:
                log = gl.where(is_spoiled(rings, count), float("nan"), earlier.log)
                yield_result(relay, Result(log, earlier.mixes), job, F)
        step, leaves = end, uniform(leaves + 1)
    return leaves


@gluon.jit
def mix_jobs(
    rings: Rings, handover: Handover, relay: Relay, scoring: Scoring, results: Results, F: gl.constexpr
) -> None:
    count, done, leaves = 0, 0, 0
    while await_job(rings.jobs, count) > 0:
        steps = read_job(rings.jobs, count).steps
        if F.segmented:
            leaves = _mix_parts(rings, handover, Progress(count, done, leaves, 0), relay, scoring, results, F)
        else:
            result, factor = _mix_leaf(rings, handover, Progress(count, done, count, 0), steps, scoring, F)
            store_rows(result, factor, is_spoiled(rings, count), read_job(rings.jobs, count), results, F)
        release(rings.jobs, count)
        count, done = uniform(count + 1), uniform(done + steps)
