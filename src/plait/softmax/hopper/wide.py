"""The wide kernel, for prefill: a job has 128 rows, and is bound by 2 (D + DV) FLOPs for each pair of row and key.

A block stays on its processor and claims jobs from the plan. One warp claims them, three move data, and two groups of
four warps take 64 rows each. A group multiplies a step's keys and the values of the step before together, and does the
softmax of the former while the latter are still under way.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from plait.core.hopper.primitives import (
    accumulator,
    allocate_barriers,
    fresh,
    hold_order,
    kernel,
    left_operand,
    relabel,
    set_barriers,
    uniform,
    zero_product,
)
from plait.core.portable.launch import follow_previous_kernel
from plait.core.portable.views import View
from plait.softmax.hopper.chains import add_link, split_off_leaf, weigh_link
from plait.softmax.hopper.forms import NOTHING, Keys, Queries, Results, Scoring
from plait.softmax.hopper.fp8 import as_halves, cache_scale, halve_queries, landing_ring
from plait.softmax.hopper.jobs import RECORD
from plait.softmax.hopper.leaves import NO_SCORE
from plait.softmax.hopper.loads import fill_queries, load_keys
from plait.softmax.hopper.online import seen_by_rows, settle_rows, store_logs, weigh_rows
from plait.softmax.hopper.outbox import Outbox, outbox_ring, post_rows, send_rows
from plait.softmax.hopper.plan import JOB_COUNT, NEXT_JOB
from plait.softmax.hopper.rings import (
    Ring,
    Rings,
    acquire,
    await_job,
    by_lane,
    is_spoiled,
    make_rings,
    open_rings,
    post_job,
    read_entry,
    read_job,
    release,
    strip_of,
    tile_of,
    tile_ring,
    with_entry,
)
from plait.softmax.hopper.segments import RESUMES
from plait.softmax.hopper.weights import ROWS, Rows, as_outputs, lane_sums, packed, rescale, soften


@gluon.jit
def _start_scores(queries: Ring, q_slot: gl.tensor, keys: Ring, slot: gl.tensor, F: gl.constexpr) -> gl.tensor:
    scores, q_slot = zero_product(ROWS, F.keys), fresh(q_slot)
    if F.dim & (F.dim - 1) == 0:  # one product needs fewer descriptors
        k = tile_of(keys, slot).permute((1, 0))
        scores = warpgroup_mma(tile_of(queries, q_slot), k, scores, use_acc=False, is_async=True)
    else:
        for strip in gl.static_range(F.dim // 64):
            q, k = strip_of(queries, q_slot, strip), strip_of(keys, slot, strip).permute((1, 0))
            scores = warpgroup_mma(q, k, scores, use_acc=strip > 0, is_async=True)
    return scores


@gluon.jit
def _start_mix(pairs: gl.tensor, values: Ring, slot: gl.tensor, mix: gl.tensor, F: gl.constexpr) -> gl.tensor:
    DTYPE: gl.constexpr = values.memory.dtype
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], DTYPE.value, is_pure=True, pack=2)
    tile = tile_of(values, slot)
    return warpgroup_mma(relabel(weights, left_operand(accumulator(F.value_dim))), tile, mix, is_async=True)


@gluon.jit
def _attend(
    rings: Rings, outbox: Outbox, scoring: Scoring, results: Results, GROUP: gl.constexpr, F: gl.constexpr
) -> None:
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator(F.keys))
    MIX: gl.constexpr = accumulator(F.value_dim)
    DTYPE: gl.constexpr = rings.v.memory.dtype
    queries = as_halves(rings.q) if F.fp8 else rings.q
    own_rows = GROUP * ROWS + gl.arange(0, ROWS, BY_ROW)
    count, done = 0, 0
    while await_job(rings.jobs, count) > 0:
        job, own_tile = read_job(rings.jobs, count), 2 * count + GROUP
        q_slot, scale = acquire(rings.q, own_tile), gl.full([ROWS], scoring.scale, gl.float32, BY_ROW)
        if F.fp8:
            scale *= gl.convert_layout(halve_queries(rings.q, q_slot, scoring, job, False, F), BY_ROW)

        k_slot = acquire(rings.k, done)
        scores = _start_scores(queries, q_slot, rings.k, k_slot, F)
        first, end = seen_by_rows(job, own_rows, scoring, F)
        rows, mix = Rows(first, end, scale), zero_product(ROWS, F.value_dim)
        top, totals = gl.full([ROWS], NO_SCORE, gl.float32, BY_ROW), gl.zeros([ROWS, 4], gl.float32, lane_sums())
        scores = warpgroup_mma_wait(0, deps=[scores])
        release(rings.k, done)
        scores, top, totals, kept = soften(scores, top, totals, rows, job, 0, scoring)
        weights = packed(scores, DTYPE)

        for step in range(1, job.steps):
            k_slot = acquire(rings.k, done + step)
            scores = _start_scores(queries, q_slot, rings.k, k_slot, F)
            mix = _start_mix(weights, rings.v, acquire(rings.v, done + step - 1), mix, F)
            scores = warpgroup_mma_wait(1, deps=[scores])
            release(rings.k, done + step)
            scores, top, totals, kept = soften(scores, top, totals, rows, job, step, scoring)
            scores, totals = fresh(scores), fresh(totals)
            hold_order(done + step)
            mix = warpgroup_mma_wait(0, deps=[mix])
            release(rings.v, done + step - 1)
            mix, weights = rescale(mix, kept), packed(scores, DTYPE)

        done += job.steps
        release(rings.q, own_tile)
        mix = _start_mix(weights, rings.v, acquire(rings.v, done - 1), mix, F)
        job, total = read_job(rings.jobs, count), relabel(gl.sum(totals, 1), BY_ROW)
        log, factor = weigh_rows(
            job, own_rows, top, total, job.part == 0, cache_scale(scoring.v_scale, job), scoring, F
        )
        log, factor = settle_rows(job, own_rows, log, factor, is_spoiled(rings, count), F)
        resumes, weight = read_entry(rings.jobs, count, RESUMES) != 0, kept
        if F.segmented and resumes:
            log, kept, weight = weigh_link(log, own_rows, results)
        store_logs(job, own_rows, log, results, F)
        mix = warpgroup_mma_wait(0, deps=[mix])
        release(rings.v, done - 1)
        release(rings.jobs, count)
        out = as_outputs(mix, relabel(factor, gl.SliceLayout(1, MIX))[:, None], job, F)
        if F.segmented and resumes:
            out = add_link(out, kept, weight, job, own_rows, results, F)
        post_rows(outbox, own_tile, out, job, results, F)
        count, done = uniform(count + 1), uniform(done)


@gluon.jit
def _move_rows(rings: Rings, outbox: Outbox, q: Queries, F: gl.constexpr) -> None:
    """Loads a job's queries, and then stores the outputs of the job before."""
    count, steps = 0, 1
    while steps > 0:
        steps = await_job(rings.jobs, count)
        if steps > 0:
            fill_queries(rings, count, q, F)
        if count > 0:
            send_rows(outbox, count - 1, read_job(rings.jobs, count - 1), F)
            release(rings.jobs, count - 1)
        count += 1


@gluon.jit
def _claim_jobs(jobs: Ring, hungry: gl.shared_memory_descriptor, plan: gl.tensor, F: gl.constexpr) -> None:
    """A job is claimed only just before it is needed, so that it goes to the block that is first to be free."""
    fields, number, count = gl.arange(0, RECORD, by_lane()), gl.program_id(0), 0
    listed = gl.load(plan + JOB_COUNT)
    record = gl.load(plan + (number + 1) * RECORD + fields)
    while number < listed:
        if F.segmented:
            record, rest, goes_on = split_off_leaf(with_entry(record, RESUMES, 0), F)
            while goes_on:
                post_job(jobs, count, record)
                mbarrier.wait(hungry, count & 1)
                record, rest, goes_on = split_off_leaf(rest, F)
                count += 1
        post_job(jobs, count, record)
        mbarrier.wait(hungry, count & 1)
        number, count = gl.atomic_add(plan + NEXT_JOB, 1, sem="relaxed"), count + 1
        record = gl.load(plan + (number + 1).to(gl.int64) * RECORD + fields, number < listed)
    post_job(jobs, count, gl.zeros_like(fields))


@kernel
def wide_kernel(
    q: View,
    k: View,
    v: View,
    q_boxes: gl.tensor | None,
    out_boxes: gl.tensor | None,
    k_boxes: gl.tensor | None,
    v_boxes: gl.tensor | None,
    table: View | None,
    sinks: View | None,
    k_scale: View | None,
    v_scale: View | None,
    results: Results,
    plan: gl.tensor,
    scale: float,
    softcap: float | None,
    left: int,
    right: int,
    page_count: int,
    F: gl.constexpr,
    LANDING: gl.constexpr,  # F, with the keys that are loaded at a time
) -> None:
    CACHE: gl.constexpr = k.base.dtype.element_ty
    DTYPE: gl.constexpr = gl.float16 if F.fp8 else CACHE
    LOADER: gl.constexpr = 56 if F.value_dim > 128 else 72  # registers
    rings = make_rings(
        tile_ring(q.base.dtype.element_ty, F.query_slots, ROWS, F.dim),
        tile_ring(DTYPE, F.key_slots, F.keys, F.dim),
        tile_ring(DTYPE, F.value_slots, F.keys, F.value_dim),
    )
    open_rings(rings, 2, 1)
    raw_keys = landing_ring(CACHE, LANDING.keys, F.dim) if F.fp8 else rings.k
    raw_values = landing_ring(CACHE, LANDING.keys, F.value_dim) if F.fp8 else rings.v
    outbox = Outbox(outbox_ring(q.base.dtype.element_ty, F.value_dim) if F.outbox else None, out_boxes)
    hungry = allocate_barriers(1)
    set_barriers(hungry, 1)
    fence_async_shared()
    scoring = Scoring(scale, softcap, left, right, sinks, k_scale, v_scale)
    keys, values = Keys(k, k_boxes, table, page_count), Keys(v, v_boxes, table, page_count)
    follow_previous_kernel()

    gl.warp_specialize(
        [
            (_attend, (rings, outbox, scoring, results, 0, F)),
            (_attend, (rings, outbox, scoring, results, 1, F)),
            (load_keys, (rings, keys, values, raw_keys, hungry.index(0), False, LANDING)),
            (load_keys, (rings, keys, values, raw_values, NOTHING, True, LANDING)),
            (_move_rows, (rings, outbox, Queries(q, q_boxes, None), F)),
            (_claim_jobs, (rings.jobs, hungry.index(0), plan, F)),
        ],
        [4, 1, 1, 1, 1],
        [(504 - LOADER) // 2, LOADER, LOADER, LOADER, LOADER],
    )
