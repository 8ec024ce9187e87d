"""The narrow kernel's transposed tiles, in strips of 64 keys or columns: their products, reductions and stores."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from plait.core.hopper.primitives import (
    accumulator,
    fresh,
    hold_order,
    left_operand,
    relabel,
    row_index,
    side_by_side,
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
    slot_of,
    strip_of,
    tile_of,
)

STRIP_SIZE = gl.constexpr(64)


class Result(NamedTuple):
    """Attention over some keys, transposed."""

    log: gl.tensor
    mixes: gl.tuple  # strips of 64 columns


@gluon.jit
def own_rows(LAYOUT: gl.constexpr, F: gl.constexpr) -> gl.tensor:
    return fresh(gl.arange(0, F.rows, gl.SliceLayout(0, LAYOUT)))


@gluon.jit
def no_result(LAYOUT: gl.constexpr, F: gl.constexpr) -> Result:
    ROWS: gl.constexpr = F.rows
    mixes: gl.tuple = ()
    for _ in gl.static_range(F.value_dim // STRIP_SIZE):
        mixes += (gl.zeros([STRIP_SIZE, ROWS], gl.float32, LAYOUT),)
    return Result(gl.full([ROWS], -float("inf"), gl.float32, gl.SliceLayout(0, LAYOUT)), mixes)


@gluon.constexpr_function
def _at_once(strips: int, fp8: bool, rows: int) -> int:
    """Strips that are started before any of their products is waited for. FP8 ones take registers, as rows do."""
    return 2 - strips % 2 if fp8 and rows > 16 else min(strips, 4)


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
def add_values(
    mixes: gl.tuple,
    ring: Ring,
    count: gl.tensor,
    weights: gl.shared_memory_descriptor,
    frees: gl.tensor,
    F: gl.constexpr,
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
        mbarrier.arrive(ring.empty.index(slot), pred=frees)
    return updated


@gluon.constexpr_function
def _of_all_warps(rows: int) -> gl.DistributedLinearLayout:
    """Of [warps, rows], where a thread has every warp's number for its own rows."""
    registers = [[1, 0], [2, 0]] + [[0, row] for row in (1, 8, 16) if row < rows]
    return gl.DistributedLinearLayout(registers, [[0, 2], [0, 4], [0, 0], [0, 0], [0, 0]], [[0, 0]] * 2, [], [4, rows])


@gluon.jit
def over_keys(x: gl.tensor, exchange: gl.shared_memory_descriptor, LARGEST: gl.constexpr) -> gl.tensor:
    """The largest or the sum of each row, in one trip through shared memory. Triton's reductions take two."""
    ROWS: gl.constexpr = x.shape[1]
    by_warp = x.reshape([x.shape[0] // STRIP_SIZE, 4, 16, ROWS])
    exchange.store(gl.max(gl.max(by_warp, 0), 1) if LARGEST else gl.sum(gl.sum(by_warp, 0), 1))
    every = exchange.load(_of_all_warps(ROWS))
    return relabel(gl.max(every, 0) if LARGEST else gl.sum(every, 0), gl.SliceLayout(0, accumulator(ROWS)))


@gluon.jit
def _store_columns(starts: gl.tensor, out: gl.tensor, real: gl.tensor, POLICY: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = out.type.layout
    BY_ROW: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    cells = relabel(starts, BY_ROW)[None, :] + row_index(out.shape[0], LAYOUT)
    gl.store(cells, out.to(starts.dtype.element_ty), relabel(real, BY_ROW)[None, :], eviction_policy=POLICY)


@gluon.jit
def _store_strips(
    starts: gl.tensor, mixes: gl.tuple, factor: gl.tensor, real: gl.tensor, POLICY: gl.constexpr, F: gl.constexpr
) -> None:
    for strip in gl.static_range(0, len(mixes), 2 if F.fp8 else 1):
        out = scaled(mixes[strip], factor[None, :])
        if F.fp8:  # even columns and odd
            odd = scaled(mixes[strip + 1], factor[None, :])
            out = gl.join(out, odd).permute([0, 2, 1]).reshape([2 * STRIP_SIZE, F.rows])
        _store_columns(starts + strip * STRIP_SIZE, out, real, POLICY)


@gluon.jit
def _cleared(mixes: gl.tuple, factor: gl.tensor) -> gl.tuple:
    cleared: gl.tuple = ()
    for strip in gl.static_range(len(mixes)):
        cleared += (gl.where(factor[None, :] == 0, 0.0, mixes[strip]),)
    return cleared


@gluon.jit
def store_rows(
    result: Result, factor: gl.tensor, spoiled: gl.tensor, job: Job, rows: gl.tensor, results: Results, F: gl.constexpr
) -> None:
    log, factor = settle_rows(job, rows, result.log, factor, spoiled, F)
    store_logs(job, rows, log, results, F)
    mixes = result.mixes
    token, head = locate_rows(job, rows, F)
    if job.slot == WHOLE:
        if has_idle_rows(job):
            hold_order(job.length)  # or every job would step through the selections
            mixes = _cleared(mixes, factor)
        _store_strips(at(results.out, (job.row, job.start + token, head)), mixes, factor, token < job.length, "", F)
    else:  # kept in L2 until the merge reads it
        _store_strips(at(results.parts, (job.slot, rows)), mixes, factor, token < job.length, "evict_last", F)
