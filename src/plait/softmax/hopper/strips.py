"""The narrow kernel's transposed tiles, in strips of keys or columns: their products and stores."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from plait.core.hopper.primitives import (
    accumulator,
    fresh,
    hold_order,
    left_operand,
    relabel,
    row_index,
    side_by_side,
    sync_warps,
    zero_product,
)
from plait.core.portable.views import at
from plait.softmax.hopper.forms import Results
from plait.softmax.hopper.fp8 import as_pairs, unpair
from plait.softmax.hopper.jobs import WHOLE, Job, has_idle_rows, locate_rows
from plait.softmax.hopper.leaves import scaled
from plait.softmax.hopper.online import settle_rows, store_logs
from plait.softmax.hopper.rings import (
    Ring,
    acquire,
    by_lane,
    joined_strip,
    release,
    slot_of,
    strip_of,
    tile_of,
)

STRIP_SIZE = gl.constexpr(64)


class Result(NamedTuple):
    """Attention over some keys, transposed."""

    log: gl.tensor  # a row to each lane
    mixes: gl.tuple  # strips of 16 columns for each warp


@gluon.jit
def lane_rows(F: gl.constexpr) -> gl.tensor:
    return fresh(gl.arange(0, F.rows, by_lane(gl.num_warps())))


@gluon.jit
def for_strips(x: gl.tensor) -> gl.tensor:
    """From a row to each lane, to a strip's layout."""
    BY_ROW: gl.constexpr = gl.SliceLayout(0, accumulator(x.shape[0], gl.num_warps()))
    return gl.gather(x, gl.arange(0, x.shape[0], BY_ROW), 0)[None, :]


@gluon.jit
def no_result(F: gl.constexpr) -> Result:
    mixes: gl.tuple = ()
    for _ in gl.static_range(F.value_dim // (16 * gl.num_warps())):
        mixes += (zero_product(16 * gl.num_warps(), F.rows),)
    return Result(gl.full([F.rows], -float("inf"), gl.float32, by_lane(gl.num_warps())), mixes)


@gluon.constexpr_function
def _at_once(strips: int, fp8: bool) -> int:
    """Strips that are started before any of their products is waited for. FP8 ones take registers."""
    return 2 - strips % 2 if fp8 else min(strips, 4)


@gluon.jit
def _key_strip(ring: Ring, slot: gl.tensor, STRIP: gl.constexpr, F: gl.constexpr) -> gl.tensor:
    """64 columns of a step's keys, as a left operand."""
    if F.fp8:
        LAYOUT: gl.constexpr = left_operand(accumulator(F.rows))
        HALVES: gl.constexpr = ring.memory.shape[2] // STRIP_SIZE
        pairs = strip_of(as_pairs(ring), slot, STRIP // HALVES).slice(STRIP % HALVES * 32, 32, dim=1)
        even, odd = unpair(pairs.load(LAYOUT))
        return side_by_side(even, odd, LAYOUT)
    else:
        return strip_of(ring, slot, STRIP)


@gluon.jit
def add_scores(
    scores: gl.tensor,
    ring: Ring,
    slot: gl.tensor,
    queries: Ring,
    q_slot: gl.tensor,
    FIRST: gl.constexpr,
    F: gl.constexpr,
) -> gl.tensor:
    """Adds the products of a step's keys with the queries' strips from FIRST on."""
    STRIPS: gl.constexpr = ring.memory.shape[0] // ring.ready.shape[0] * ring.memory.shape[2] // STRIP_SIZE
    BATCH: gl.constexpr = _at_once(STRIPS, F.fp8) if F.fp8 else STRIPS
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
    WIDTH: gl.constexpr = 16 * gl.num_warps()
    strips: gl.tuple = ()
    if F.fp8:
        LAYOUT: gl.constexpr = left_operand(accumulator(F.rows, gl.num_warps()))
        for strip in gl.static_range(FIRST // 2, END // 2):
            strips += unpair(joined_strip(as_pairs(ring), slot, strip, WIDTH).permute((1, 0)).load(LAYOUT))
    else:
        for strip in gl.static_range(FIRST, END):
            strips += (joined_strip(ring, slot, strip, WIDTH).permute((1, 0)),)
    return strips


@gluon.jit
def add_values(
    mixes: gl.tuple, ring: Ring, count: gl.tensor, weights: gl.shared_memory_descriptor, F: gl.constexpr
) -> gl.tuple:
    """Uses up a step's entries of the ring. The scorer has waited for latent ones."""
    PIECES: gl.constexpr = F.pieces
    STRIPS: gl.constexpr = len(mixes) // PIECES
    BATCH: gl.constexpr = _at_once(STRIPS, F.fp8)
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
        sync_warps()
        release(ring, entry)
    return updated


@gluon.jit
def _store_columns(starts: gl.tensor, out: gl.tensor, POLICY: gl.constexpr, FIRST: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = out.type.layout
    starts = relabel(starts.reshape([out.shape[1]]), gl.SliceLayout(0, LAYOUT))
    real = (starts.to(gl.int64) != 0)[None, :]
    cells = gl.multiple_of(starts, 16)[None, :] + FIRST + row_index(out.shape[0], LAYOUT)
    gl.store(cells, out.to(starts.dtype.element_ty), real, eviction_policy=POLICY)


@gluon.jit
def _store_strips(
    starts: gl.tensor, mixes: gl.tuple, factor: gl.tensor, real: gl.tensor, POLICY: gl.constexpr, F: gl.constexpr
) -> None:
    starts = for_strips(gl.where(real, starts.to(gl.int64), 0)).to(starts.dtype)
    for strip in gl.static_range(0, len(mixes), 2 if F.fp8 else 1):
        out = scaled(mixes[strip], factor)
        if F.fp8:  # even columns and odd
            out = gl.join(out, scaled(mixes[strip + 1], factor)).permute([0, 2, 1]).reshape([2 * out.shape[0], F.rows])
        _store_columns(starts, out, POLICY, strip * mixes[0].shape[0])


@gluon.jit
def _cleared(mixes: gl.tuple, factor: gl.tensor) -> gl.tuple:
    cleared: gl.tuple = ()
    for strip in gl.static_range(len(mixes)):
        cleared += (gl.where(factor == 0, 0.0, mixes[strip]),)
    return cleared


@gluon.jit
def store_rows(
    result: Result, factor: gl.tensor, spoiled: gl.tensor, job: Job, results: Results, F: gl.constexpr
) -> None:
    rows = lane_rows(F)
    log, factor = settle_rows(job, rows, result.log, factor, spoiled, F)
    store_logs(job, rows, log, results, F)
    mixes, factor = result.mixes, for_strips(factor)
    token, head = locate_rows(job, rows, F)
    if job.slot != WHOLE:  # kept in L2 until the merge reads it
        _store_strips(at(results.parts, (job.slot, rows)), mixes, factor, token < job.length, "evict_last", F)
    else:
        if has_idle_rows(job):
            hold_order(job.length)  # or every job would step through the selections
            mixes = _cleared(mixes, factor)
        _store_strips(at(results.out, (job.row, job.start + token, head)), mixes, factor, token < job.length, "", F)
