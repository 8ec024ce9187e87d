"""The narrow kernel, for decode and verify: a job has 8, 16 or 32 rows, and is bound by the bytes of the cache.

Products are transposed. Keys, and then the values' columns, take the 64 rows of a wgmma, so few queries waste little,
a latent head of 512 fits in registers, and FP8 is widened in registers on its way in. One warp deals the block's jobs
and three load. The scorer makes a step's weights while the mixer adds up the values of the step before.

A small batch is over in a few microseconds, so whatever can be is done while the first job is dealt. Code past the
first 64 KB is slow to arrive. The first partition's lies last, so that is the mixer, which starts last and skips most.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from plait.core.hopper.primitives import kernel, sync_warps
from plait.core.portable.views import View
from plait.softmax.hopper.deal import clear_parts, deal_jobs
from plait.softmax.hopper.forms import Keys, Queries, Results, Scoring
from plait.softmax.hopper.handover import Handover, make_handover, open_handover
from plait.softmax.hopper.jobs import Batch
from plait.softmax.hopper.loads import fill_queries, load_keys, prefetch_keys
from plait.softmax.hopper.mix import mix_jobs
from plait.softmax.hopper.relay import Relay
from plait.softmax.hopper.rings import Rings, await_job, await_opening, make_rings, open_rings, release, tile_ring
from plait.softmax.hopper.score import score_jobs
from plait.softmax.hopper.shares import Stretch, find_stretch, guess_first_step
from plait.softmax.portable.spans import Lengths


@gluon.jit
def _prefetch_and_mix(
    rings: Rings,
    handover: Handover,
    batch: Batch,
    stretch: Stretch,
    most_parts: gl.tensor,
    keys: Keys,
    relay: Relay,
    scoring: Scoring,
    results: Results,
    F: gl.constexpr,
) -> None:
    if keys.table is not None:
        request, head, key = guess_first_step(batch, stretch, most_parts, F)
        prefetch_keys(keys, request, head, key, F)
    await_opening(F)
    mix_jobs(rings, handover, relay, scoring, results, F)


@gluon.jit
def _score(rings: Rings, handover: Handover, scoring: Scoring, F: gl.constexpr) -> None:
    await_opening(F)
    score_jobs(rings, handover, scoring, F)


@gluon.jit
def _load_cache(rings: Rings, keys: Keys, values: Keys, VALUES: gl.constexpr, F: gl.constexpr) -> None:
    await_opening(F)
    load_keys(rings, keys, values, rings.v if VALUES else rings.k, None, VALUES, F)


@gluon.jit
def _prepare_and_load_queries(
    rings: Rings,
    handover: Handover,
    q: Queries,
    most_parts: gl.tensor,
    part_jobs: gl.tensor,
    part_count: gl.tensor,
    F: gl.constexpr,
) -> None:
    open_rings(rings, 1, 1 + F.latent)
    open_handover(handover)
    if not F.segmented:
        clear_parts(most_parts, part_jobs, part_count)
    await_opening(F, True)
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
    relay: Relay,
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
    leads: int,
    F: gl.constexpr,
    LOADER: gl.constexpr,  # registers
    SCORER: gl.constexpr,
) -> None:
    CACHE: gl.constexpr = k.base.dtype.element_ty
    rings = make_rings(
        tile_ring(q.base.dtype.element_ty, F.query_slots, F.rows, F.dim + F.latent * F.value_dim),
        tile_ring(CACHE, F.key_slots, F.keys, F.dim),
        tile_ring(CACHE, F.value_slots, F.keys, F.value_dim // F.pieces),
    )
    handover = make_handover(gl.float16 if F.fp8 else CACHE, F)
    batch = Batch(lengths, requests, tokens, kv_heads, capacity, left, right, least, most)
    scoring = Scoring(scale, softcap, left, right, sinks, k_scale, v_scale)
    if leads:
        gdc_wait()  # `deal_jobs` lets the next kernel start

    stretch = find_stretch(batch, most_parts, F)
    sync_warps()  # Triton 3.6 passes the partitions their arguments where a slow warp may still be reading a reduction
    keys, values, queries = Keys(k, None, table, page_count), Keys(v, None, table, page_count), Queries(q, None, qv)
    gl.warp_specialize(
        [
            (_prefetch_and_mix, (rings, handover, batch, stretch, most_parts, keys, relay, scoring, results, F)),
            (_score, (rings, handover, scoring, F)),
            (_load_cache, (rings, keys, values, False, F)),
            (_load_cache, (rings, keys, values, True, F)),
            (_prepare_and_load_queries, (rings, handover, queries, most_parts, part_jobs, part_count, F)),
            (deal_jobs, (rings.jobs, batch, stretch, most_parts, part_jobs, part_count, F)),
        ],
        [4, 1, 1, 1, 1],
        [SCORER, LOADER, LOADER, LOADER, LOADER],
    )
