"""The narrow kernel, for decode and verify: a job has 16 or 32 rows, and is bound by the bytes of the cache.

Products are transposed. Keys, and then the values' columns, take the 64 rows of a wgmma, so few queries waste little,
a latent head of 512 fits in one group's registers, and FP8 is widened in registers on its way in. One warp deals the
block's jobs, three load, and one group of four multiplies.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from plait.core.hopper.primitives import (
    accumulator,
    fresh,
    kernel,
    left_operand,
    row_index,
    side_by_side,
    swizzled,
    sync_warps,
    uniform,
    zero_product,
)
from plait.core.portable.launch import follow_previous_kernel
from plait.core.portable.views import View, at
from plait.softmax.hopper.forms import NOTHING, Keys, Results, Scoring
from plait.softmax.hopper.fp8 import as_halves, as_pairs, halve_queries, unpair
from plait.softmax.hopper.jobs import WHOLE, Batch, Job, locate_rows
from plait.softmax.hopper.loads import load_keys, load_queries
from plait.softmax.hopper.online import NO_SCORE, capped, finish_rows, gain, seen_by_rows
from plait.softmax.hopper.rings import (
    Ring,
    Rings,
    acquire,
    await_job,
    is_spoiled,
    job_ring,
    read_job,
    release,
    strip_of,
    tile_ring,
)
from plait.softmax.hopper.shares import deal_jobs, find_stretch
from plait.softmax.portable.spans import Lengths

_STRIP = gl.constexpr(64)
_AT_ONCE = gl.constexpr(4)  # FP8 strips that are widened before any of their products is waited for


@gluon.jit
def _key_strip(ring: Ring, slot: gl.tensor, STRIP: gl.constexpr, F: gl.constexpr) -> gl.tensor:
    """64 columns of a step's keys, as a left operand."""
    if F.fp8:
        LAYOUT: gl.constexpr = left_operand(accumulator(F.rows))
        HALVES: gl.constexpr = ring.memory.shape[2] // _STRIP
        pairs = strip_of(as_pairs(ring), slot, STRIP // HALVES).slice(STRIP % HALVES * 32, 32, dim=1)
        even, odd = unpair(pairs.load(LAYOUT))
        return side_by_side(even, odd, LAYOUT)
    else:
        return strip_of(ring, slot, STRIP)


@gluon.jit
def _add_scores(
    scores: gl.tensor, ring: Ring, slot: gl.tensor, queries: Ring, q_slot: gl.tensor, FIRST: gl.constexpr, F: gl.constexpr
) -> gl.tensor:
    """Adds the products of a step's keys with the queries' strips from FIRST on."""
    STRIPS: gl.constexpr = ring.memory.shape[0] // F.stages * ring.memory.shape[2] // _STRIP
    BATCH: gl.constexpr = min(STRIPS, _AT_ONCE) if F.fp8 else STRIPS
    q_slot = fresh(q_slot)
    for first in gl.static_range(0, STRIPS, BATCH):
        keys = ()
        for strip in gl.static_range(first, first + BATCH):
            keys += (_key_strip(ring, slot, strip, F),)
        for strip in gl.static_range(BATCH):
            q = strip_of(queries, q_slot, FIRST + first + strip).permute((1, 0))
            scores = warpgroup_mma(keys[strip], q, scores, use_acc=FIRST + first + strip > 0, is_async=True)
        scores = warpgroup_mma_wait(0, deps=(scores,) + keys)[0]
    return scores


@gluon.jit
def _value_strips(ring: Ring, slot: gl.tensor, FIRST: gl.constexpr, END: gl.constexpr, F: gl.constexpr) -> gl.tuple:
    """Strips of a step's values, transposed, as left operands. FP8 gives a strip's even columns, and then its odd."""
    strips = ()
    if F.fp8:
        for strip in gl.static_range(FIRST // 2, END // 2):
            strips += unpair(strip_of(as_pairs(ring), slot, strip).permute((1, 0)).load(left_operand(accumulator(F.rows))))
    else:
        for strip in gl.static_range(FIRST, END):
            strips += (strip_of(ring, slot, strip).permute((1, 0)),)
    return strips


@gluon.jit
def _add_values(
    mixes: gl.tuple, kept: gl.tensor, ring: Ring, slot: gl.tensor, weights: gl.shared_memory_descriptor, F: gl.constexpr
) -> gl.tuple:
    BATCH: gl.constexpr = min(len(mixes), _AT_ONCE) if F.fp8 else len(mixes)
    updated = ()
    for first in gl.static_range(0, len(mixes), BATCH):
        values, rescaled, started = _value_strips(ring, slot, first, first + BATCH, F), (), ()
        for strip in gl.static_range(BATCH):
            rescaled += (mixes[first + strip] * kept,)
        for strip in gl.static_range(BATCH):
            started += (warpgroup_mma(values[strip], weights, rescaled[strip], is_async=True),)
        updated += warpgroup_mma_wait(0, deps=started + values)[:BATCH]
    return updated


@gluon.jit
def _store_strips(starts: gl.tensor, mixes: gl.tuple, factor: gl.tensor, real: gl.tensor, F: gl.constexpr) -> None:
    """By way of shared memory, since a lane holds no two neighbouring columns."""
    LAYOUT: gl.constexpr = starts.type.layout.parent
    cells = starts[None, :] + row_index(_STRIP * (1 + F.fp8), LAYOUT)
    for first in gl.static_range(0, len(mixes), 1 + F.fp8):
        mix = mixes[first] * factor[None, :]
        if F.fp8:
            mix = gl.join(mix, mixes[first + 1] * factor[None, :]).permute([0, 2, 1]).reshape([2 * _STRIP, F.rows])
        gl.store(cells + first * _STRIP, gl.convert_layout(mix, LAYOUT).to(starts.dtype.element_ty), real[None, :])


@gluon.jit
def _store_rows(mixes: gl.tuple, factor: gl.tensor, job: Job, results: Results, F: gl.constexpr) -> None:
    rows = gl.arange(0, F.rows, gl.SliceLayout(0, gl.BlockedLayout([4, 1], [16, 2], [1, 4], [0, 1])))
    token, head = locate_rows(job, rows, F)
    if job.slot == WHOLE:
        _store_strips(at(results.out, (job.row, job.start + token, head)), mixes, factor, token < job.length, F)
    else:
        _store_strips(at(results.parts, (job.slot, rows)), mixes, factor, token < job.length, F)


@gluon.jit
def _attend(rings: Rings, scoring: Scoring, results: Results, F: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = accumulator(F.rows)
    BY_ROW: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    queries = as_halves(rings.q) if F.fp8 else rings.q
    shared_weights = gl.allocate_shared_memory(queries.memory.dtype, [F.rows, F.keys], swizzled(F.keys)).permute((1, 0))
    rows, count, done = gl.arange(0, F.rows, BY_ROW), 0, 0
    while await_job(rings.jobs, count) > 0:
        job = read_job(rings.jobs, count)
        first, end = seen_by_rows(job, rows, scoring, F)
        q_slot, scale = acquire(rings.q, count), gl.full([F.rows], scoring.scale, gl.float32, BY_ROW)
        if F.fp8:
            scale *= gl.convert_layout(halve_queries(rings.q, q_slot, scoring, job, True, F), BY_ROW)
        top, totals = gl.full([F.rows], NO_SCORE, gl.float32, BY_ROW), zero_product(F.keys, F.rows)
        to_base_2, mixes = gain(scale, scoring), ()
        for _ in gl.static_range(F.value_dim // _STRIP):
            mixes += (zero_product(_STRIP, F.rows),)

        for step in range(job.steps):
            scores = _add_scores(gl.zeros_like(totals), rings.k, acquire(rings.k, done), queries, q_slot, 0, F)
            release(rings.k, done)
            if F.latent:
                scores = _add_scores(scores, rings.v, acquire(rings.v, done), queries, q_slot, F.dim // _STRIP, F)
            scores, key = capped(scores, scale[None, :], scoring), job.key + step * F.keys
            if (key < job.clear_first) | (key + F.keys > job.clear_end):
                keys = key + row_index(F.keys, LAYOUT)
                scores = gl.where((keys >= first[None, :]) & (keys < end[None, :]), scores, -float("inf"))
            new_top = gl.maximum(top, gl.max(scores, 0) * to_base_2)
            weights, kept = gl.exp2(scores * to_base_2[None, :] - new_top[None, :]), gl.exp2(top - new_top)[None, :]
            top, totals = new_top, gl.fma(totals, kept, weights)
            shared_weights.store(weights.to(shared_weights.dtype))
            fence_async_shared()
            sync_warps()
            mixes = _add_values(mixes, kept, rings.v, acquire(rings.v, done), shared_weights, F)
            release(rings.v, done)
            done += 1

        release(rings.q, count)
        job = read_job(rings.jobs, count)
        factor = finish_rows(job, rows, top, gl.sum(totals, 0), is_spoiled(rings, count), scoring, results, F)
        release(rings.jobs, count)
        _store_rows(mixes, factor, job, results, F)
        count, done = uniform(count + 1), uniform(done)


@kernel
def narrow_kernel(
    q: View,
    qv: View | None,
    k: View,
    v: View,
    k_boxes: gl.tensor | None,
    v_boxes: gl.tensor | None,
    table: View | None,
    sinks: View | None,
    k_scale: View | None,
    v_scale: View | None,
    results: Results,
    part_jobs: gl.tensor,
    part_count: gl.tensor,
    lengths: Lengths,
    scale: float,
    softcap: float | None,
    left: int,
    right: int,
    page_count: int,
    requests: int,
    tokens: int,
    kv_heads: int,
    capacity: int,
    least: int,
    most: int,
    segments: int,
    F: gl.constexpr,
) -> None:
    CACHE: gl.constexpr = k.base.dtype.element_ty
    jobs, spoiled = job_ring(4)
    rings = Rings(
        jobs,
        spoiled,
        tile_ring(q.base.dtype.element_ty, F.query_slots, F.rows, F.dim + F.latent * F.value_dim, 1),
        tile_ring(CACHE, F.stages, F.keys, F.dim, 1),
        tile_ring(CACHE, F.stages, F.keys, F.value_dim, 1),
    )
    fence_async_shared()
    batch = Batch(lengths, requests, tokens, kv_heads, capacity, left, right, least, most)
    scoring = Scoring(scale, softcap, left, right, sinks, k_scale, v_scale)
    follow_previous_kernel()

    stretch = find_stretch(batch, segments, part_count, F)
    gl.warp_specialize(
        [
            (_attend, (rings, scoring, results, F)),
            (load_keys, (rings, Keys(k, k_boxes, table, page_count), rings.k, NOTHING, False, F)),
            (load_keys, (rings, Keys(v, v_boxes, table, page_count), rings.v, NOTHING, True, F)),
            (load_queries, (rings, q, qv, F)),
            (deal_jobs, (jobs, batch, stretch, segments, part_jobs, F)),
        ],
        [1, 1, 1, 1],
        [56, 56, 56, 56],
    )
