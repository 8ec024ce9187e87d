"""How the narrow kernel's blocks share out a batch. Each works out its own share, which spares a launch.

All tiles are laid end to end, each as long as its steps and one more, and every block takes an equal stretch. A tile
that crosses the end of a stretch is split there, or in a segmented form at the nearest cut that `segments` allows.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import quotient, running_sum
from plait.softmax.hopper.jobs import (
    Batch,
    Request,
    boundary,
    larger,
    read_request,
)
from plait.softmax.hopper.rings import by_lane
from plait.softmax.hopper.segments import Cuts, cut_request, step_at

_LEAST_STRETCH = gl.constexpr(2)
_FRACTION_BITS = gl.constexpr(7)
_SCAN = gl.constexpr(128)


class Stretch(NamedTuple):
    first: gl.tensor
    end: gl.tensor
    size: gl.tensor  # with `bits` binary places, so that tiles of one length are all cut alike
    bits: gl.tensor
    total: gl.tensor  # of all stretches
    # The request in which it starts.
    number: gl.tensor
    start: gl.tensor
    position: gl.tensor
    slot: gl.tensor


@gluon.jit
def live_tiles(batch: Batch, request: Request, most_parts: gl.tensor, F: gl.constexpr) -> gl.tensor:
    """Of all heads. The tiles after them count as one step: padding, or all of them if none may be split."""
    live = gl.minimum(gl.cdiv(request.used * F.group, F.rows), request.tiles) * batch.kv_heads
    return live if F.segmented else gl.where(most_parts > 1, live, 0)


@gluon.jit
def extent_of(batch: Batch, request: Request, most_parts: gl.tensor, F: gl.constexpr) -> gl.tensor:
    return live_tiles(batch, request, most_parts, F) * request.steps + request.tiles * batch.kv_heads


@gluon.jit
def slots_of(batch: Batch, request: Request, cuts: Cuts, most_parts: gl.tensor, F: gl.constexpr) -> gl.tensor:
    parts = quotient(request.steps + cuts.part - 1, cuts.part)
    return gl.where(parts > 1, parts * live_tiles(batch, request, most_parts, F), 0)


@gluon.jit
def _read_requests(batch: Batch, first: gl.tensor, earliest: gl.tensor, F: gl.constexpr) -> Request:
    numbers = first + gl.arange(0, _SCAN, by_lane(gl.num_warps()))
    starts = boundary(batch, numbers)
    if batch.lengths.cu_seqlens_q is not None:
        starts = gl.associative_scan(gl.maximum(starts, earliest), 0, larger)
    return read_request(batch, numbers, starts, F)


@gluon.jit
def _sum_and_latest(a: gl.tensor, b: gl.tensor, x: gl.tensor, y: gl.tensor) -> gl.tuple:
    return a + x, gl.maximum(b, y)


@gluon.jit
def _latest(
    a: gl.tensor, b: gl.tensor, c: gl.tensor, d: gl.tensor, w: gl.tensor, x: gl.tensor, y: gl.tensor, z: gl.tensor
) -> gl.tuple:
    return gl.maximum(a, w), gl.maximum(b, x), gl.maximum(c, y), gl.maximum(d, z)


@gluon.jit
def find_stretch(batch: Batch, most_parts: gl.tensor, F: gl.constexpr) -> Stretch:
    FIRST: gl.constexpr = 0 if batch.lengths.cu_seqlens_q is None else -1
    total, earliest = 0, 0
    block = gl.num_programs(0) - 1 - gl.program_id(0) if F.segmented else gl.program_id(0)  # see `relay`
    if FIRST == 0 and batch.requests == 1:
        total = extent_of(batch, read_request(batch, gl.to_tensor(0), gl.to_tensor(0), F), most_parts, F)
    else:
        for first in range(FIRST, batch.requests - FIRST, _SCAN):
            some = _read_requests(batch, first, earliest, F)
            extent, earliest = gl.reduce((extent_of(batch, some, most_parts, F), some.start), 0, _sum_and_latest)
            total += extent
    bits = gl.where(total < 1 << 30 - _FRACTION_BITS, _FRACTION_BITS, 0)
    least = gl.minimum(most_parts, _LEAST_STRETCH)
    size = gl.maximum(quotient((total << bits) + gl.num_programs(0) - 1, gl.num_programs(0)), least << bits)
    own_first, own_end = block * size >> bits, gl.minimum((block + 1) * size >> bits, total)

    # Each round ends on the last request that starts no later than the stretch. The next round begins with it.
    number, start, position, slot, first = FIRST, 0, 0, 0, FIRST - _SCAN
    while (number >= first + _SCAN - 1) & (number <= batch.requests) & (batch.requests > 1):
        first = number
        some = _read_requests(batch, first, start, F)
        extents = extent_of(batch, some, most_parts, F)
        positions, slots = position + running_sum(extents, 0) - extents, 0 * extents
        if F.segmented:
            slots = slots_of(batch, some, cut_request(some, most_parts, size >> bits, F), most_parts, F)
            slots = slot + running_sum(slots, 0) - slots
        reached = positions <= own_first
        candidates = (
            gl.where(reached, some.number, -1),
            gl.where(reached, some.start, 0),
            gl.where(reached, positions, 0),
            gl.where(reached, slots, 0),
        )
        number, start, position, slot = gl.reduce(candidates, 0, _latest)
    return Stretch(own_first, own_end, size, bits, total, number, start, position, slot)


@gluon.jit
def block_at(position: gl.tensor, stretch: Stretch) -> gl.tensor:
    return quotient(((position + 1) << stretch.bits) - 1, stretch.size)


@gluon.jit
def guess_first_step(batch: Batch, stretch: Stretch, most_parts: gl.tensor, F: gl.constexpr) -> gl.tuple:
    """(request, head, key) at which a stretch most likely starts. It is known well before the first job."""
    request = read_request(batch, gl.maximum(stretch.number, 0), stretch.start, F)
    ahead = stretch.first - stretch.position
    index = quotient(ahead, request.steps + 1)
    head = index - quotient(index, batch.kv_heads) * batch.kv_heads
    step = ahead - index * (request.steps + 1)
    if F.segmented:
        cuts = cut_request(request, most_parts, stretch.size >> stretch.bits, F)
        step = step_at(step + stretch.end - stretch.first, request.steps, cuts)
    return request, head, request.key + step * F.keys
