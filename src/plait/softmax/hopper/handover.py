"""Passes a leaf from the narrow kernel's group that multiplies to its folder, where one group cannot hold a tile twice.

Shared memory has no room to spare, so the leaf goes where the values of its last step were, and the folder frees them.
It goes in parcels: as many strips as one entry of that ring holds. Each comes with an entry of a ring of notes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from plait.core.hopper.primitives import fresh, hold_order, reinterpret, sync_warps, unswizzled
from plait.softmax.hopper.rings import Ring, acquire, make_ring, release, reserve, slot_of
from plait.softmax.hopper.strips import STRIP_SIZE

# The folder's strips. A thread has only a row or two, so their scalars take few registers.
FOLDER = gl.constexpr(gl.BlockedLayout([4, 1], [8, 4], [1, 4], [0, 1]))
_SWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(8, 2, 4, [1, 0]))  # so that neither group's lanes share a bank


@gluon.jit
def ring_of_notes(F: gl.constexpr) -> Ring:
    """That of a leaf's first parcel has its tops and totals."""
    return make_ring(gl.allocate_shared_memory(gl.float32, [2 * F.pieces, F.rows], unswizzled(1)), F.pieces)


@gluon.jit
def _place(values: Ring, done: gl.tensor, STRIP: gl.constexpr, F: gl.constexpr) -> gl.shared_memory_descriptor:
    ROOM: gl.constexpr = F.value_dim // F.pieces * F.keys * (2 - F.fp8) // (4 * STRIP_SIZE * F.rows)
    SHAPE: gl.constexpr = [F.value_slots * ROOM, F.rows, STRIP_SIZE]
    places = reinterpret(values.memory, gl.float32, SHAPE, _SWIZZLED)
    PARCEL: gl.constexpr = F.value_dim // STRIP_SIZE // F.parcels
    slot = slot_of(values, done * F.pieces + STRIP // PARCEL % F.pieces)
    return places.index(fresh(slot) * ROOM + STRIP % PARCEL).permute((1, 0))


@gluon.jit
def hand_over(
    top: gl.tensor,
    total: gl.tensor,
    mixes: gl.tuple,
    values: Ring,
    done: gl.tensor,
    notes: Ring,
    leaves: gl.tensor,
    F: gl.constexpr,
) -> None:
    """The leaf's last step has so many `done` before it, and the leaf so many `leaves`."""
    PARCELS: gl.constexpr = F.parcels
    PARCEL: gl.constexpr = len(mixes) // PARCELS
    for parcel in gl.static_range(PARCELS):
        slot = reserve(notes, leaves * F.parcels + parcel)
        if parcel == 0:
            notes.memory.index(2 * slot).store(top)
            notes.memory.index(2 * slot + 1).store(total)
        for strip in gl.static_range(parcel * PARCEL, (parcel + 1) * PARCEL):
            _place(values, done, strip, F).store(mixes[strip])
        sync_warps()
        mbarrier.arrive(notes.ready.index(slot))


@gluon.jit
def await_leaf(notes: Ring, leaves: gl.tensor, F: gl.constexpr) -> gl.tuple:
    """(tops, totals)"""
    BY_ROW: gl.constexpr = gl.SliceLayout(0, FOLDER)
    slot = acquire(notes, leaves * F.parcels)
    return notes.memory.index(2 * slot).load(BY_ROW), notes.memory.index(2 * slot + 1).load(BY_ROW)


@gluon.jit
def take_strip(
    values: Ring, done: gl.tensor, notes: Ring, leaves: gl.tensor, STRIP: gl.constexpr, F: gl.constexpr
) -> gl.tensor:
    """After `await_leaf`, each strip in turn."""
    PARCEL: gl.constexpr = F.value_dim // STRIP_SIZE // F.parcels
    count = leaves * F.parcels + STRIP // PARCEL
    if STRIP > 0 and STRIP % PARCEL == 0:
        acquire(notes, count)
    if STRIP % 2 == 0:
        hold_order(count)  # or all strips would be loaded first
    strip = _place(values, done, STRIP, F).load(FOLDER)
    if (STRIP + 1) % PARCEL == 0:
        sync_warps()
        release(notes, count)
        if STRIP // PARCEL + F.pieces >= F.parcels:
            release(values, done * F.pieces + STRIP // PARCEL % F.pieces)
    return strip
