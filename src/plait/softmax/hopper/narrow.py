"""The narrow kernel, for decode and verify: a job has 8, 16 or 32 rows, and is bound by the bytes of the cache.

Products are transposed. Keys, and then the values' columns, take the 64 rows of a wgmma, so few queries waste little,
a latent head of 512 fits in one group's registers, and FP8 is widened in registers on its way in. One warp deals the
block's jobs, three load, and one group of four multiplies. A small batch is over in a few microseconds, so whatever
can be is done while the first job is dealt.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait
from triton.language.extra.cuda import gdc_wait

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
from plait.core.portable.views import View, at
from plait.softmax.hopper.forms import Keys, Queries, Results, Scoring
from plait.softmax.hopper.fp8 import as_halves, as_pairs, halve_queries, unpair
from plait.softmax.hopper.jobs import WHOLE, Batch, Job, locate_rows
from plait.softmax.hopper.loads import fill_queries, load_keys, prefetch_keys
from plait.softmax.hopper.online import NO_SCORE, capped, finish_rows, gain, raise_top, seen_by_rows
from plait.softmax.hopper.rings import (
    Ring,
    Rings,
    acquire,
    await_job,
    await_opening,
    is_spoiled,
    make_rings,
    open_rings,
    read_job,
    release,
    slot_of,
    strip_of,
    tile_of,
    tile_ring,
)
from plait.softmax.hopper.shares import Stretch, clear_parts, deal_jobs, find_stretch, guess_first_step
from plait.softmax.portable.spans import Lengths

_STRIP = gl.constexpr(64)


@gluon.constexpr_function
def _at_once(strips: int, fp8: bool, rows: int) -> int:
    """Strips that are started before any of their products is waited for. FP8 ones take registers, as rows do."""
    return 2 - strips % 2 if fp8 and rows > 16 else min(strips, 4)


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
    scores: gl.tensor,
    ring: Ring,
    slot: gl.tensor,
    queries: Ring,
    q_slot: gl.tensor,
    FIRST: gl.constexpr,
    F: gl.constexpr,
) -> gl.tensor:
    """Adds the products of a step's keys with the queries' strips from FIRST on."""
    STRIPS: gl.constexpr = ring.memory.shape[0] // ring.ready.shape[0] * ring.memory.shape[2] // _STRIP
    BATCH: gl.constexpr = _at_once(STRIPS, F.fp8, F.rows) if F.fp8 else STRIPS
    q_slot = fresh(q_slot)
    if not (F.fp8 or F.latent or F.dim & (F.dim - 1)):  # one product needs fewer descriptors
        q = tile_of(queries, q_slot).permute((1, 0))
        scores = warpgroup_mma_wait(
            0, deps=[warpgroup_mma(tile_of(ring, slot), q, scores, use_acc=False, is_async=True)]
        )
    else:
        for first in gl.static_range(0, STRIPS, BATCH):
            keys: gl.tuple = ()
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
    strips: gl.tuple = ()
    if F.fp8:
        for strip in gl.static_range(FIRST // 2, END // 2):
            strips += unpair(
                strip_of(as_pairs(ring), slot, strip).permute((1, 0)).load(left_operand(accumulator(F.rows)))
            )
    else:
        for strip in gl.static_range(FIRST, END):
            strips += (strip_of(ring, slot, strip).permute((1, 0)),)
    return strips


@gluon.jit
def _rescale(mixes: gl.tuple, kept: gl.tensor) -> gl.tuple:
    rescaled: gl.tuple = ()
    for strip in gl.static_range(len(mixes)):
        rescaled += (mixes[strip] * kept[None, :],)
    return rescaled


@gluon.jit
def _add_values(
    mixes: gl.tuple, ring: Ring, count: gl.tensor, weights: gl.shared_memory_descriptor, F: gl.constexpr
) -> gl.tuple:
    """Uses up a step's entries of the ring."""
    PIECES: gl.constexpr = F.pieces
    STRIPS: gl.constexpr = len(mixes) // PIECES
    BATCH: gl.constexpr = _at_once(STRIPS, F.fp8, F.rows)
    updated: gl.tuple = ()
    for piece in gl.static_range(PIECES):
        entry = count * F.pieces + piece
        slot = slot_of(ring, entry) if F.latent else acquire(ring, entry)
        for first in gl.static_range(0, STRIPS, BATCH):
            values = _value_strips(ring, slot, first, first + BATCH, F)
            started: gl.tuple = ()
            for strip in gl.static_range(BATCH):
                started += (
                    warpgroup_mma(values[strip], weights, mixes[piece * STRIPS + first + strip], is_async=True),
                )
            updated += warpgroup_mma_wait(0, deps=started + values)[:BATCH]
        release(ring, entry)
    return updated


@gluon.jit
def _store_strips(starts: gl.tensor, mixes: gl.tuple, factor: gl.tensor, real: gl.tensor, F: gl.constexpr) -> None:
    places, factor = row_index(_STRIP, accumulator(F.rows)), factor[None, :]
    for strip in gl.static_range(len(mixes)):
        columns = strip // 2 * 2 * _STRIP + strip % 2 + 2 * places if F.fp8 else strip * _STRIP + places
        out = gl.where(factor == 0, 0.0, mixes[strip] * factor)  # even if a value is not finite
        gl.store(starts[None, :] + columns, out.to(starts.dtype.element_ty), real[None, :])


@gluon.jit
def _store_rows(
    mixes: gl.tuple, factor: gl.tensor, job: Job, rows: gl.tensor, results: Results, F: gl.constexpr
) -> None:
    token, head = locate_rows(job, rows, F)
    if job.slot == WHOLE:
        _store_strips(at(results.out, (job.row, job.start + token, head)), mixes, factor, token < job.length, F)
    else:
        _store_strips(at(results.parts, (job.slot, rows)), mixes, factor, token < job.length, F)


@gluon.jit
def _attend(rings: Rings, scoring: Scoring, results: Results, F: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = accumulator(F.rows)
    BY_ROW: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    STRIPS: gl.constexpr = F.value_dim // F.pieces // _STRIP
    queries = as_halves(rings.q) if F.fp8 else rings.q
    shared_weights = gl.allocate_shared_memory(queries.memory.dtype, [F.rows, F.keys], swizzled(F.keys)).permute((1, 0))
    count, done = 0, 0
    while await_job(rings.jobs, count) > 0:
        job, rows = read_job(rings.jobs, count), gl.arange(0, F.rows, BY_ROW)
        first, end = seen_by_rows(job, rows, scoring, F)
        q_slot, scale = acquire(rings.q, count), gl.full([F.rows], scoring.scale, gl.float32, BY_ROW)
        if F.fp8:
            scale *= gl.convert_layout(halve_queries(rings.q, q_slot, scoring, job, True, F), BY_ROW)
        top, totals = gl.full([F.rows], NO_SCORE, gl.float32, BY_ROW), zero_product(F.keys, F.rows)
        to_base_2 = gain(scale, scoring)
        mixes: gl.tuple = ()
        for _ in gl.static_range(F.value_dim // _STRIP):
            mixes += (zero_product(_STRIP, F.rows),)

        for step in range(job.steps):
            scores = _add_scores(gl.zeros_like(totals), rings.k, acquire(rings.k, done), queries, q_slot, 0, F)
            release(rings.k, done)
            for piece in gl.static_range(F.value_dim // _STRIP // STRIPS * F.latent):
                slot = acquire(rings.v, done * F.pieces + piece)
                scores = _add_scores(scores, rings.v, slot, queries, q_slot, F.dim // _STRIP + piece * STRIPS, F)
            scores, key = capped(scores, scale[None, :], scoring), job.key + step * F.keys
            if (key < job.clear_first) | (key + F.keys > job.clear_end):
                keys = key + row_index(F.keys, LAYOUT)
                scores = gl.where((keys >= first[None, :]) & (keys < end[None, :]), scores, -float("inf"))
            top, kept = raise_top(top, gl.max(scores, 0) * to_base_2)
            weights = gl.exp2(scores * to_base_2[None, :] - top[None, :])
            shared_weights.store(weights.to(shared_weights.dtype))
            fence_async_shared()
            totals = gl.fma(totals, kept[None, :], weights)
            if gl.min(kept, 0) < 1:
                mixes = _rescale(mixes, kept)
            sync_warps()
            mixes = _add_values(mixes, rings.v, done, shared_weights, F)
            done += 1

        release(rings.q, count)
        job, rows = read_job(rings.jobs, count), fresh(rows)
        factor = finish_rows(job, rows, top, gl.sum(totals, 0), is_spoiled(rings, count), scoring, results, F)
        release(rings.jobs, count)
        _store_rows(mixes, factor, job, rows, results, F)
        count, done = uniform(count + 1), uniform(done)


@gluon.jit
def _prefetch_and_attend(
    rings: Rings, batch: Batch, stretch: Stretch, x: Keys, scoring: Scoring, results: Results, F: gl.constexpr
) -> None:
    if x.table is not None and F.segment_keys == 0:
        request, head, key = guess_first_step(batch, stretch, F)
        prefetch_keys(x, request, head, key, F)
    await_opening()
    _attend(rings, scoring, results, F)


@gluon.jit
def _load_cache(rings: Rings, x: Keys, VALUES: gl.constexpr, F: gl.constexpr) -> None:
    await_opening()
    load_keys(rings, x, rings.v if VALUES else rings.k, None, VALUES, F)


@gluon.jit
def _prepare_and_load_queries(
    rings: Rings, q: Queries, stretch: Stretch, part_jobs: gl.tensor, part_count: gl.tensor, F: gl.constexpr
) -> None:
    open_rings(rings, 1)
    clear_parts(stretch, part_jobs, part_count, F)
    await_opening(True)
    count = 0
    while await_job(rings.jobs, count) > 0:
        fill_queries(rings, count, q, F)
        release(rings.jobs, count)
        count += 1


@kernel
def narrow_kernel(
    q: View,
    qv: View | None,
    k: View,
    v: View,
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
    most_parts: int,
    F: gl.constexpr,
) -> None:
    CACHE: gl.constexpr = k.base.dtype.element_ty
    LOADER: gl.constexpr = 96 if F.light else 56  # registers
    rings = make_rings(
        tile_ring(q.base.dtype.element_ty, F.query_slots, F.rows, F.dim + F.latent * F.value_dim),
        tile_ring(CACHE, F.key_slots, F.keys, F.dim),
        tile_ring(CACHE, F.value_slots, F.keys, F.value_dim // F.pieces),
    )
    batch = Batch(lengths, requests, tokens, kv_heads, capacity, left, right, least, most)
    scoring = Scoring(scale, softcap, left, right, sinks, k_scale, v_scale)
    gdc_wait()  # `deal_jobs` lets the next kernel start

    stretch = find_stretch(batch, most_parts, F)
    keys, values = Keys(k, None, table, page_count), Keys(v, None, table, page_count)
    gl.warp_specialize(
        [
            (_prefetch_and_attend, (rings, batch, stretch, keys, scoring, results, F)),
            (_load_cache, (rings, keys, False, F)),
            (_load_cache, (rings, values, True, F)),
            (_prepare_and_load_queries, (rings, Queries(q, None, qv), stretch, part_jobs, part_count, F)),
            (deal_jobs, (rings.jobs, batch, stretch, most_parts, part_jobs, F)),
        ],
        [1, 1, 1, 1],
        [LOADER, LOADER, LOADER, LOADER],
    )
