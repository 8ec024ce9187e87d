"""How the narrow kernel's blocks share out a batch. Each works out its own share, which spares a launch.

All tiles are laid end to end, each as long as its steps and one more, and every block takes an equal stretch. A tile
that crosses the end of a stretch is split there. With `segment_keys`, a tile is instead cut at places that depend on
its request alone, and a block takes the segments that start in its stretch.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import quotient, running_sum
from plait.softmax.hopper.jobs import RECORD, Batch, Request, boundary, larger, make_job, read_request
from plait.softmax.hopper.rings import Ring, await_opening, by_lane, post_job, record_of

SHORT_ROWS = gl.constexpr(32)  # a request is short if it has at most so many, or a single query
LONG_SEGMENT = gl.constexpr(2048)  # keys
_LEAST_STRETCH = gl.constexpr(2)
_FRACTION_BITS = gl.constexpr(7)
_SCAN = gl.constexpr(128)


class Stretch(NamedTuple):
    first: gl.tensor
    end: gl.tensor
    size: gl.tensor  # with `bits` binary places, so that tiles of one length are all cut alike
    bits: gl.tensor
    all_slots: gl.tensor
    # The request in which it starts.
    number: gl.tensor
    start: gl.tensor
    position: gl.tensor
    slot: gl.tensor


@gluon.jit
def _live_tiles(batch: Batch, request: Request, most_parts: gl.tensor, F: gl.constexpr) -> gl.tensor:
    """Of all heads. The tiles after them count as one step: padding, or all of them if none may be split."""
    live = gl.minimum(gl.cdiv(request.used * F.group, F.rows), request.tiles) * batch.kv_heads
    return live if F.segment_keys > 0 else gl.where(most_parts > 1, live, 0)


@gluon.jit
def _extent(batch: Batch, request: Request, most_parts: gl.tensor, F: gl.constexpr) -> gl.tensor:
    return _live_tiles(batch, request, most_parts, F) * request.steps + request.tiles * batch.kv_heads


@gluon.jit
def _segment_steps(request: Request, most_parts: gl.tensor, F: gl.constexpr) -> gl.tensor:
    """Only a short request is cut, which bounds the partial results."""
    size = gl.minimum(gl.minimum(gl.maximum(request.used, 1), SHORT_ROWS) * F.segment_keys, LONG_SEGMENT) // F.keys
    parts = gl.minimum(gl.maximum(quotient(request.steps + size // 2, size), 1), most_parts)
    short = (request.used == 1) | (request.used <= SHORT_ROWS // F.group)
    return gl.where(short, quotient(request.steps + parts - 1, parts), request.steps)


@gluon.jit
def _slots(batch: Batch, request: Request, most_parts: gl.tensor, F: gl.constexpr) -> gl.tensor:
    if F.segment_keys == 0:
        return 0 * request.steps
    else:
        parts = gl.cdiv(request.steps, _segment_steps(request, most_parts, F))
        return gl.where(parts > 1, parts * _live_tiles(batch, request, most_parts, F), 0)


@gluon.jit
def _read_requests(batch: Batch, first: gl.tensor, earliest: gl.tensor, F: gl.constexpr) -> Request:
    numbers = first + gl.arange(0, _SCAN, by_lane(gl.num_warps()))
    starts = boundary(batch, numbers)
    if batch.lengths.cu_seqlens_q is not None:
        starts = gl.associative_scan(gl.maximum(starts, earliest), 0, larger)
    return read_request(batch, numbers, starts, F)


@gluon.jit
def _sums(a: gl.tensor, b: gl.tensor, c: gl.tensor, x: gl.tensor, y: gl.tensor, z: gl.tensor) -> gl.tuple:
    return a + x, b + y, gl.maximum(c, z)


@gluon.jit
def _latest(
    a: gl.tensor, b: gl.tensor, c: gl.tensor, d: gl.tensor, w: gl.tensor, x: gl.tensor, y: gl.tensor, z: gl.tensor
) -> gl.tuple:
    return gl.maximum(a, w), gl.maximum(b, x), gl.maximum(c, y), gl.maximum(d, z)


@gluon.jit
def find_stretch(batch: Batch, most_parts: gl.tensor, F: gl.constexpr) -> Stretch:
    FIRST: gl.constexpr = 0 if batch.lengths.cu_seqlens_q is None else -1
    total, all_slots, earliest, block = 0, 0, 0, gl.program_id(0)
    if FIRST == 0 and batch.requests == 1:
        only = read_request(batch, gl.to_tensor(0), gl.to_tensor(0), F)
        total, all_slots = _extent(batch, only, most_parts, F), _slots(batch, only, most_parts, F)
    else:
        for first in range(FIRST, batch.requests - FIRST, _SCAN):
            some = _read_requests(batch, first, earliest, F)
            measures = (_extent(batch, some, most_parts, F), _slots(batch, some, most_parts, F), some.start)
            extent, slots, earliest = gl.reduce(measures, 0, _sums)
            total, all_slots = total + extent, all_slots + slots
    if F.segment_keys == 0:  # one part that began before a block, and one that goes on after it
        all_slots = gl.where(most_parts > 1, 2 * gl.num_programs(0), 0)
    bits = gl.where(total < 1 << 30 - _FRACTION_BITS, _FRACTION_BITS, 0)
    least = gl.minimum(most_parts, _LEAST_STRETCH)
    size = gl.maximum(quotient((total << bits) + gl.num_programs(0) - 1, gl.num_programs(0)), least << bits)
    own_first, own_end = block * size >> bits, gl.minimum((block + 1) * size >> bits, total)

    # Each round ends on the last request that starts no later than the stretch. The next round begins with it.
    number, start, position, slot, first = FIRST, 0, 0, 0, FIRST - _SCAN
    while (number >= first + _SCAN - 1) & (number <= batch.requests) & (batch.requests > 1):
        first = number
        some = _read_requests(batch, first, start, F)
        extents, slots = _extent(batch, some, most_parts, F), _slots(batch, some, most_parts, F)
        positions = position + running_sum(extents, 0) - extents
        if F.segment_keys > 0:
            slots = slot + running_sum(slots, 0) - slots
        reached = positions <= own_first
        candidates = (
            gl.where(reached, some.number, -1),
            gl.where(reached, some.start, 0),
            gl.where(reached, positions, 0),
            gl.where(reached, slots, 0),
        )
        number, start, position, slot = gl.reduce(candidates, 0, _latest)
    return Stretch(own_first, own_end, size, bits, all_slots, number, start, position, slot)


@gluon.jit
def _block_at(position: gl.tensor, stretch: Stretch) -> gl.tensor:
    return quotient(((position + 1) << stretch.bits) - 1, stretch.size)


@gluon.jit
def guess_first_step(batch: Batch, stretch: Stretch, F: gl.constexpr) -> gl.tuple:
    """(request, head, key) at which a stretch most likely starts. It is known well before the first job."""
    request = read_request(batch, gl.maximum(stretch.number, 0), stretch.start, F)
    ahead = stretch.first - stretch.position
    index = quotient(ahead, request.steps + 1)
    head = index - quotient(index, batch.kv_heads) * batch.kv_heads
    return request, head, request.key + (ahead - index * (request.steps + 1)) * F.keys


@gluon.jit
def clear_parts(stretch: Stretch, part_jobs: gl.tensor, part_count: gl.tensor, F: gl.constexpr) -> None:
    """Without segments, a block may leave its two entries of the list unused."""
    block = gl.program_id(0)
    gl.store(part_count, stretch.all_slots, block == 0)
    if F.segment_keys == 0:
        gl.store(part_jobs + 2 * block * RECORD + gl.arange(0, 2 * RECORD, by_lane()), 0, 2 * block < stretch.all_slots)


@gluon.jit
def _start_merge() -> None:
    """Lets the next kernel start. It may read the list of parts without waiting for this kernel's end."""
    ASM: gl.constexpr = "fence.acq_rel.gpu; bar.warp.sync -1; griddepcontrol.launch_dependents; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(ASM, "=r,~{memory}", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def deal_jobs(
    jobs: Ring,
    batch: Batch,
    stretch: Stretch,
    most_parts: gl.tensor,
    part_jobs: gl.tensor,
    F: gl.constexpr,
) -> None:
    """Posts the jobs of a stretch, and lists for the merge those that are parts."""
    fields, block = gl.arange(0, RECORD, by_lane()), gl.program_id(0)
    number, start, position, first_slot = stretch.number, stretch.start, stretch.position, stretch.slot
    here, count = stretch.first, 0
    while here < stretch.end:
        request = read_request(batch, number, start, F)
        live, extent = _live_tiles(batch, request, most_parts, F), _extent(batch, request, most_parts, F)
        while here < gl.minimum(position + extent, stretch.end):
            index, steps = quotient(here - position, request.steps + 1), request.steps
            tile_first = position + index * (steps + 1)
            after_tile = tile_first + steps + 1
            if index >= live:
                index, steps, tile_first, after_tile = here - position - live * steps, 1, here, here + 1
            first_step = here - tile_first
            if F.segment_keys == 0:
                first_block = _block_at(tile_first, stretch)
                part, parts = block - first_block, _block_at(tile_first + steps - 1, stretch) - first_block + 1
                end_step = gl.where(index < live, gl.minimum(stretch.end - tile_first, steps), request.steps)
                slot = first_block + block
                entry, here = 2 * block + (part == 0).to(gl.int32), after_tile
            else:
                size = _segment_steps(request, most_parts, F)
                part, parts = gl.cdiv(first_step, size), gl.cdiv(steps, size)
                first_step, end_step, slot = part * size, part * size + size, first_slot + index * parts + part
                entry, here = slot, gl.minimum(tile_first + end_step, after_tile)
            if (first_step < steps) & (tile_first + first_step < stretch.end):
                tile = quotient(index, batch.kv_heads)
                head = index - tile * batch.kv_heads
                record = record_of(make_job(batch, request, tile, head, first_step, end_step, slot, part, parts, F))
                if count == 0:
                    await_opening()
                post_job(jobs, count, record)
                gl.store(part_jobs + entry.to(gl.int64) * RECORD + fields, record, parts > 1)
                count += 1
        position, first_slot = position + extent, first_slot + _slots(batch, request, most_parts, F)
        if batch.lengths.cu_seqlens_q is not None:
            start += request.length
        number += 1
    if count == 0:
        await_opening()
    post_job(jobs, count, gl.zeros_like(fields))
    _start_merge()
