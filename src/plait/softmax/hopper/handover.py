"""What the narrow kernel's scorer hands to its mixer: each step's weights, and each leaf's tops and totals."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from plait.core.hopper.primitives import accumulator, relabel, swizzled, sync_warps, uniform, unswizzled
from plait.softmax.hopper.rings import Ring, acquire, by_lane, make_ring, open_ring, read_entry, release, reserve
from plait.softmax.hopper.segments import LEAF_STEPS

_SLOTS = gl.constexpr(2)


class Handover(NamedTuple):
    weights: Ring
    kept: gl.shared_memory_descriptor  # of the earlier steps, for each entry of `weights`
    totals: Ring  # each warp's own
    tops: gl.shared_memory_descriptor  # for each entry of `totals`


@gluon.jit
def make_handover(DTYPE: gl.constexpr, F: gl.constexpr) -> Handover:
    return Handover(
        make_ring(gl.allocate_shared_memory(DTYPE, [_SLOTS, F.rows, F.keys], swizzled(F.keys)), _SLOTS),
        gl.allocate_shared_memory(gl.float32, [_SLOTS, F.rows], unswizzled(1)),
        make_ring(gl.allocate_shared_memory(gl.float32, [_SLOTS, F.rows, 4], unswizzled(2)), _SLOTS),
        gl.allocate_shared_memory(gl.float32, [_SLOTS, F.rows], unswizzled(1)),
    )


@gluon.jit
def open_handover(handover: Handover) -> None:
    open_ring(handover.weights, 1)
    open_ring(handover.totals, 1)


@gluon.jit
def end_of_leaf(jobs: Ring, count: gl.tensor, step: gl.tensor, steps: gl.tensor, F: gl.constexpr) -> gl.tensor:
    """Without segments a job is one leaf."""
    return uniform(gl.minimum(step + read_entry(jobs, count, LEAF_STEPS), steps)) if F.segmented else steps


@gluon.jit
def post_weights(handover: Handover, done: gl.tensor, weights: gl.tensor, kept: gl.tensor) -> None:
    slot = reserve(handover.weights, done)
    handover.weights.memory.index(slot).permute((1, 0)).store(weights.to(handover.weights.memory.dtype))
    handover.kept.index(slot).store(kept)
    fence_async_shared()
    sync_warps()
    mbarrier.arrive(handover.weights.ready.index(slot))


@gluon.jit
def await_weights(handover: Handover, done: gl.tensor, F: gl.constexpr) -> gl.tuple:
    """(weights, kept). The caller releases them."""
    slot = acquire(handover.weights, done)
    kept = handover.kept.index(slot).load(gl.SliceLayout(0, accumulator(F.rows, gl.num_warps())))
    return handover.weights.memory.index(slot).permute((1, 0)), kept


@gluon.jit
def post_totals(handover: Handover, leaves: gl.tensor, top: gl.tensor, totals: gl.tensor) -> None:
    slot = reserve(handover.totals, leaves)
    handover.totals.memory.index(slot).permute((1, 0)).store(totals)
    handover.tops.index(slot).store(top)
    sync_warps()
    mbarrier.arrive(handover.totals.ready.index(slot))


@gluon.jit
def take_totals(handover: Handover, leaves: gl.tensor) -> gl.tuple:
    """(top, total), with a row to each lane."""
    slot = acquire(handover.totals, leaves)
    top = handover.tops.index(slot).load(by_lane(gl.num_warps()))
    totals = handover.totals.memory.index(slot).load(gl.BlockedLayout([1, 4], [32, 1], [gl.num_warps(), 1], [1, 0]))
    sync_warps()
    release(handover.totals, leaves)
    return top, relabel(gl.sum(totals, 1), by_lane(gl.num_warps()))
