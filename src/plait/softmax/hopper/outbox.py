"""A tile in shared memory, through which the wide kernel's outputs leave.

A processor stores about 32 bytes a cycle, and a group that stored its own rows would stand still for a whole step. The
two groups use the tile in turn, each with barriers of its own.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from plait.core.hopper.primitives import column_index, fresh, start_store, swizzled
from plait.core.portable.views import at
from plait.softmax.hopper.forms import Results
from plait.softmax.hopper.jobs import WHOLE, Job, locate_rows
from plait.softmax.hopper.rings import Ring, acquire, as_boxes, make_ring, open_ring, release, reserve, slot_of

_ROWS = gl.constexpr(64)


class Outbox(NamedTuple):
    ring: Ring | None
    boxes: gl.tensor | None  # a descriptor of `out`, if a tile is whole tokens


@gluon.jit
def outbox_ring(DTYPE: gl.constexpr, COLUMNS: gl.constexpr) -> Ring:
    ring = make_ring(gl.allocate_shared_memory(DTYPE, [_ROWS, COLUMNS], swizzled(COLUMNS)), 2)
    open_ring(ring, 1)
    return ring


@gluon.jit
def _is_whole_box(job: Job, tile: gl.tensor, F: gl.constexpr) -> gl.tensor:
    return (job.slot == WHOLE) & (job.offset + (tile % 2 + 1) * _ROWS <= job.length * F.group)


@gluon.jit
def _store_rows(
    out: gl.tensor, tile: gl.tensor, job: Job, results: Results, PART: gl.constexpr, F: gl.constexpr
) -> None:
    LAYOUT: gl.constexpr = out.type.layout
    rows = fresh(tile % 2 * _ROWS + gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT)))
    token, head = locate_rows(job, rows, F)
    starts = at(results.parts, (job.slot, rows)) if PART else at(results.out, (job.row, job.start + token, head))
    gl.store(starts[:, None] + column_index(F.value_dim, LAYOUT), out, (token < job.length)[:, None])


@gluon.jit
def post_rows(outbox: Outbox, tile: gl.tensor, out: gl.tensor, job: Job, results: Results, F: gl.constexpr) -> None:
    """The group itself stores what the copy engine cannot: fp32, and tiles that are not whole tokens of the request."""
    RUNS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    if outbox.ring is not None:
        reserve(outbox.ring, tile + 1)  # passes once the tile before this one has left
    if job.slot != WHOLE:
        _store_rows(out, tile, job, results, True, F)
    elif outbox.ring is None:
        _store_rows(out.to(results.out.base.dtype.element_ty), tile, job, results, False, F)
    else:
        outbox.ring.memory.store(out.to(outbox.ring.memory.dtype))
        if outbox.boxes is not None and _is_whole_box(job, tile, F):
            fence_async_shared()
        else:
            _store_rows(outbox.ring.memory.load(RUNS), tile, job, results, False, F)
    if outbox.ring is not None:
        mbarrier.arrive(outbox.ring.ready.index(slot_of(outbox.ring, tile)))


@gluon.jit
def send_rows(outbox: Outbox, count: gl.tensor, job: Job, F: gl.constexpr) -> None:
    """One warp sends off what both groups post of a job."""
    if outbox.ring is not None:
        for tile in range(2 * count, 2 * count + 2):
            acquire(outbox.ring, tile)
            if outbox.boxes is not None:
                if _is_whole_box(job, tile, F):
                    token, head = locate_rows(job, tile % 2 * _ROWS, F)
                    strips = as_boxes(outbox.ring.memory, F.group)
                    for strip in gl.static_range(F.value_dim // 64):
                        start_store(outbox.boxes, [job.row, job.start + token, head, 64 * strip], strips.index(strip))
                    tma.store_wait(0)
            release(outbox.ring, tile)
