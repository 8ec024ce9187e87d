"""Folds each job's leaves into its parts, in a form with segments. The group that multiplies does, or else a folder."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import accumulator, fresh, uniform
from plait.softmax.hopper.attend import Turn, begin_turn, make_desk, sum_steps
from plait.softmax.hopper.forms import Results, Scoring
from plait.softmax.hopper.fp8 import cache_scale
from plait.softmax.hopper.handover import FOLDER, await_leaf, take_strip
from plait.softmax.hopper.jobs import in_slot
from plait.softmax.hopper.leaves import add_leaf, scaled, weigh_leaf
from plait.softmax.hopper.online import weigh_rows
from plait.softmax.hopper.relay import Relay, await_baton, resume_result, yield_result
from plait.softmax.hopper.rings import Ring, Rings, await_job, is_spoiled, read_entry, read_job, release
from plait.softmax.hopper.segments import LEAF_STEPS, PART_STEPS, RESUMES, YIELDS
from plait.softmax.hopper.strips import Result, no_result, own_rows, store_rows


class Progress(NamedTuple):
    count: gl.tensor  # of the jobs before this one
    done: gl.tensor  # their steps
    leaves: gl.tensor  # folded so far
    step: gl.tensor  # of this job


@gluon.jit
def _fold_leaf(
    result: Result,
    rings: Rings,
    source: Turn | Ring,
    now: Progress,
    end_step: gl.tensor,
    v_scale: gl.tensor,
    scoring: Scoring,
    F: gl.constexpr,
) -> Result:
    """A folder's source is its ring of notes."""
    LAYOUT: gl.constexpr = result.mixes[0].type.layout
    if F.folder:
        top, total = await_leaf(source, now.leaves, F)
    else:
        leaf = sum_steps(rings, source, now.step, end_step, scoring, F)
        top, total = leaf.top, leaf.totals
    job = read_job(rings.jobs, now.count)
    with_sinks = (job.part + now.step == 0) & (read_entry(rings.jobs, now.count, RESUMES) == 0)
    log, factor = weigh_rows(job, own_rows(LAYOUT, F), top, total, with_sinks, v_scale, scoring, F)
    log, kept, weight = weigh_leaf(result.log, log)
    folded: gl.tuple = ()
    for strip in gl.static_range(len(result.mixes)):
        if F.folder:
            mix = take_strip(rings.v, now.done + end_step - 1, source, now.leaves, strip, F)
        else:
            mix = leaf.mixes[strip]
        mix = add_leaf(result.mixes[strip], kept[None, :], scaled(mix, factor[None, :]), weight[None, :])
        folded += (fresh(mix) if F.folder else mix,)  # done before the next is loaded
    return Result(log, folded)


@gluon.jit
def _finish_part(
    result: Result, rings: Rings, count: gl.tensor, later: gl.tensor, relay: Relay, results: Results, F: gl.constexpr
) -> None:
    """The job's part that is so many `later` than its first."""
    LAYOUT: gl.constexpr = result.mixes[0].type.layout
    job, rows, spoiled = read_job(rings.jobs, count), own_rows(LAYOUT, F), is_spoiled(rings, count)
    job = in_slot(job, job.slot + later)
    if read_entry(rings.jobs, count, YIELDS) != 0:
        yield_result(relay, Result(gl.where(spoiled, float("nan"), result.log), result.mixes), job, F)
    else:
        store_rows(result, gl.where(result.log == -float("inf"), 0.0, 1.0), spoiled, job, rows, results, F)


@gluon.jit
def fold_jobs(
    rings: Rings, notes: Ring | None, relay: Relay, scoring: Scoring, results: Results, F: gl.constexpr
) -> None:
    LAYOUT: gl.constexpr = FOLDER if F.folder else accumulator(F.rows)
    desk, count, done, leaves = None if F.folder else make_desk(rings, F), 0, 0, 0
    while await_job(rings.jobs, count) > 0:
        source = notes if F.folder else begin_turn(rings, desk, count, done, scoring, F)
        job, step, later = read_job(rings.jobs, count), 0, 0
        v_scale = cache_scale(scoring.v_scale, job)
        while step < job.steps:
            result = no_result(LAYOUT, F)
            part_end = uniform(gl.minimum(step + read_entry(rings.jobs, count, PART_STEPS), job.steps))
            if read_entry(rings.jobs, count, RESUMES) != 0:
                if F.folder:
                    await_baton(relay)
                result = resume_result(relay, read_job(rings.jobs, count), LAYOUT, F)
            while step < part_end:
                end = uniform(gl.minimum(step + read_entry(rings.jobs, count, LEAF_STEPS), part_end))
                now = Progress(count, done, leaves, step)
                result = _fold_leaf(result, rings, source, now, end, v_scale, scoring, F)
                step, leaves = end, uniform(leaves + 1)
            _finish_part(result, rings, count, later, relay, results, F)
            later = uniform(later + 1)
        release(rings.jobs, count)
        count, done = uniform(count + 1), uniform(done + job.steps)
