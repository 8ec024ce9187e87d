"""The narrow kernel, for decode and verify: a job has 8, 16 or 32 rows, and is bound by the bytes of the cache.

Products are transposed. Keys, and then the values' columns, take the 64 rows of a wgmma, so few queries waste little,
a latent head of 512 fits in one group's registers, and FP8 is widened in registers on its way in. One warp deals the
block's jobs, three load, one group of four multiplies, and in some forms a second one folds. A small batch is over in a
few microseconds, so whatever can be is done while the first job is dealt.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from plait.core.hopper.primitives import kernel
from plait.core.portable.views import View
from plait.softmax.hopper.attend import attend, attend_for_folder
from plait.softmax.hopper.deal import clear_parts, deal_jobs
from plait.softmax.hopper.fold import fold_jobs
from plait.softmax.hopper.forms import NOTHING, Keys, Queries, Results, Scoring
from plait.softmax.hopper.handover import ring_of_notes
from plait.softmax.hopper.jobs import Batch
from plait.softmax.hopper.loads import fill_queries, load_keys, prefetch_keys
from plait.softmax.hopper.relay import Relay, await_baton
from plait.softmax.hopper.rings import (
    Ring,
    Rings,
    await_job,
    await_opening,
    make_rings,
    open_ring,
    open_rings,
    read_entry,
    release,
    tile_ring,
)
from plait.softmax.hopper.segments import RESUMES
from plait.softmax.hopper.shares import Stretch, find_stretch, guess_first_step
from plait.softmax.portable.spans import Lengths


@gluon.jit
def _prefetch_and_attend(
    rings: Rings,
    notes: Ring | None,
    batch: Batch,
    stretch: Stretch,
    most_parts: gl.tensor,
    x: Keys,
    values: Keys,
    relay: Relay,
    scoring: Scoring,
    results: Results,
    F: gl.constexpr,
) -> None:
    if x.table is not None:
        request, head, key = guess_first_step(batch, stretch, most_parts, F)
        if F.latent and F.segmented:  # its dealing is slow, and most of its keys are values
            for half in gl.static_range(1 if F.fp8 else 2):
                prefetch_keys(values, request, head, key + half * 32, F.value_dim, F)
        prefetch_keys(x, request, head, key, F.dim, F)
    await_opening(F)
    if F.folder:
        attend_for_folder(rings, notes, scoring, F)
    elif F.segmented:
        fold_jobs(rings, notes, relay, scoring, results, F)
    else:
        attend(rings, scoring, results, F)


@gluon.jit
def _fold(rings: Rings, notes: Ring, relay: Relay, scoring: Scoring, results: Results, F: gl.constexpr) -> None:
    await_opening(F)
    fold_jobs(rings, notes, relay, scoring, results, F)


@gluon.jit
def _load_cache(rings: Rings, x: Keys, VALUES: gl.constexpr, F: gl.constexpr) -> None:
    await_opening(F)
    load_keys(rings, x, rings.v if VALUES else rings.k, None, VALUES, F)


@gluon.jit
def _prepare_and_load_queries(
    rings: Rings,
    notes: Ring | None,
    q: Queries,
    relay: Relay,
    most_parts: gl.tensor,
    part_jobs: gl.tensor,
    part_count: gl.tensor,
    F: gl.constexpr,
) -> None:
    open_rings(rings, 1, F.folder)
    if F.folder:
        open_ring(notes, 1)
    if not F.segmented:
        clear_parts(most_parts, part_jobs, part_count)
    await_opening(F, True)
    count = 0
    while await_job(rings.jobs, count) > 0:
        if F.segmented and not F.folder and read_entry(rings.jobs, count, RESUMES) != 0:
            await_baton(relay)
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
    FOLDER: gl.constexpr,
) -> None:
    CACHE: gl.constexpr = k.base.dtype.element_ty
    rings = make_rings(
        tile_ring(q.base.dtype.element_ty, F.query_slots, F.rows, F.dim + F.latent * F.value_dim),
        tile_ring(CACHE, F.key_slots, F.keys, F.dim),
        tile_ring(CACHE, F.value_slots, F.keys, F.value_dim // F.pieces),
    )
    batch = Batch(lengths, requests, tokens, kv_heads, capacity, left, right, least, most)
    scoring = Scoring(scale, softcap, left, right, sinks, k_scale, v_scale)
    if leads:
        gdc_wait()  # `deal_jobs` lets the next kernel start

    stretch = find_stretch(batch, most_parts, F)
    keys, values, queries = Keys(k, None, table, page_count), Keys(v, None, table, page_count), Queries(q, None, qv)
    if F.folder:  # Gluon takes only a literal list of partitions
        notes = ring_of_notes(F)
        gl.warp_specialize(
            [
                (
                    _prefetch_and_attend,
                    (rings, notes, batch, stretch, most_parts, keys, values, relay, scoring, results, F),
                ),
                (_fold, (rings, notes, relay, scoring, results, F)),
                (_load_cache, (rings, keys, False, F)),
                (_load_cache, (rings, values, True, F)),
                (_prepare_and_load_queries, (rings, notes, queries, relay, most_parts, part_jobs, part_count, F)),
                (deal_jobs, (rings.jobs, batch, stretch, most_parts, part_jobs, part_count, F)),
            ],
            [4, 1, 1, 1, 1],
            [FOLDER, LOADER, LOADER, LOADER, LOADER],
        )
    else:
        gl.warp_specialize(
            [
                (
                    _prefetch_and_attend,
                    (rings, NOTHING, batch, stretch, most_parts, keys, values, relay, scoring, results, F),
                ),
                (_load_cache, (rings, keys, False, F)),
                (_load_cache, (rings, values, True, F)),
                (_prepare_and_load_queries, (rings, NOTHING, queries, relay, most_parts, part_jobs, part_count, F)),
                (deal_jobs, (rings.jobs, batch, stretch, most_parts, part_jobs, part_count, F)),
            ],
            [1, 1, 1, 1],
            [LOADER, LOADER, LOADER, LOADER],
        )
