"""The warp of the narrow kernel that turns its block's stretch into jobs, and lists their parts for the merge."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from plait.core.hopper.primitives import quotient
from plait.softmax.hopper.jobs import (
    KEY,
    PART,
    RECORD,
    SLOT,
    STEPS,
    Batch,
    Request,
    make_job,
    read_request,
)
from plait.softmax.hopper.rings import Ring, await_opening, by_lane, post_job, record_of, with_entry
from plait.softmax.hopper.segments import BY_LEAF, LEAF_STEPS, PART_STEPS, RESUMES, YIELDS, Cuts, cut_request, step_at
from plait.softmax.hopper.shares import Stretch, block_at, extent_of, live_tiles, slots_of


class Tile(NamedTuple):
    request: Request
    number: gl.tensor  # within its request and head
    head: gl.tensor
    live: gl.tensor
    position: gl.tensor
    steps: gl.tensor


@gluon.jit
def clear_parts(most_parts: gl.tensor, part_jobs: gl.tensor, part_count: gl.tensor) -> None:
    """Without segments a block has two entries of the list: for a part that began before it, and one that goes on."""
    block, split = gl.program_id(0), most_parts > 1
    gl.store(part_count, gl.where(split, 2 * gl.num_programs(0), 0), block == 0)
    gl.store(part_jobs + 2 * block * RECORD + gl.arange(0, 2 * RECORD, by_lane()), 0, split)


@gluon.jit
def _start_merge() -> None:
    """Lets the next kernel start. It may read the list of parts without waiting for this kernel's end."""
    ASM: gl.constexpr = "fence.acq_rel.gpu; bar.warp.sync -1; griddepcontrol.launch_dependents; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(ASM, "=r,~{memory}", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _post(jobs: Ring, count: gl.tensor, record: gl.tensor, F: gl.constexpr) -> None:
    if count == 0:
        await_opening(F)
    post_job(jobs, count, record)


@gluon.jit
def _list_part(part_jobs: gl.tensor, entry: gl.tensor, record: gl.tensor, listed: gl.tensor) -> None:
    gl.store(part_jobs + entry.to(gl.int64) * RECORD + gl.arange(0, RECORD, by_lane()), record, listed)


@gluon.jit
def _deal_run(
    jobs: Ring, count: gl.tensor, batch: Batch, stretch: Stretch, tile: Tile, part_jobs: gl.tensor, F: gl.constexpr
) -> gl.tensor:
    """One job, of a tile's steps that lie in the stretch."""
    block, first_step = gl.program_id(0), gl.maximum(stretch.first - tile.position, 0)
    if first_step < tile.steps:
        first_block = block_at(tile.position, stretch)
        part, parts = block - first_block, block_at(tile.position + tile.steps - 1, stretch) - first_block + 1
        end_step = gl.where(tile.live, gl.minimum(stretch.end - tile.position, tile.steps), tile.request.steps)
        job = make_job(
            batch, tile.request, tile.number, tile.head, first_step, end_step, first_block + block, part, parts, F
        )
        record = record_of(job)
        _post(jobs, count, record, F)
        _list_part(part_jobs, 2 * block + (part == 0).to(gl.int32), record, parts > 1)
        count += 1
    return count


@gluon.jit
def _deal_segments(
    jobs: Ring,
    count: gl.tensor,
    batch: Batch,
    stretch: Stretch,
    tile: Tile,
    cuts: Cuts,
    request_slot: gl.tensor,
    part_jobs: gl.tensor,
    F: gl.constexpr,
) -> gl.tensor:
    """Up to three jobs: the beginning of a part, whole parts, and the end of a part."""
    high = step_at(gl.maximum(stretch.first - tile.position, 0), tile.steps, cuts)
    low = step_at(stretch.end - tile.position, tile.steps, cuts)
    parts, lowest = quotient(tile.steps + cuts.part - 1, cuts.part), quotient(low + cuts.part - 1, cuts.part)
    first_slot = request_slot + (tile.number * batch.kv_heads + tile.head) * parts
    while high > low:
        last = quotient(high - 1, cuts.part)
        yields = high < gl.minimum((last + 1) * cuts.part, tile.steps)
        part = gl.where(yields, last, gl.minimum(lowest, last))
        first_step = gl.maximum(part * cuts.part, low)
        job = make_job(batch, tile.request, tile.number, tile.head, first_step, high, first_slot + part, part, parts, F)
        # A tile that is cut does not skip the steps that it cannot see, since the cuts would shift.
        record = with_entry(record_of(job), STEPS, gl.where(cuts.allowed, high - first_step, job.steps))
        record = with_entry(record, KEY, gl.where(cuts.allowed, tile.request.key + first_step * F.keys, job.key))
        record = with_entry(with_entry(record, RESUMES, first_step > part * cuts.part), YIELDS, yields)
        record = with_entry(
            with_entry(with_entry(record, LEAF_STEPS, cuts.leaf), PART_STEPS, cuts.part), BY_LEAF, cuts.by_leaf
        )
        _post(jobs, count, record, F)
        for each in range(part, last + 1):
            listed = with_entry(with_entry(record, PART, each), SLOT, first_slot + each)
            _list_part(part_jobs, first_slot + each, listed, (parts > 1) & ~yields)
        count, high = count + 1, first_step
    return count


@gluon.jit
def deal_jobs(
    jobs: Ring,
    batch: Batch,
    stretch: Stretch,
    most_parts: gl.tensor,
    part_jobs: gl.tensor,
    part_count: gl.tensor,
    F: gl.constexpr,
) -> None:
    number, start, position, slot = stretch.number, stretch.start, stretch.position, stretch.slot
    here, count = stretch.first, 0
    while here < stretch.end:
        request = read_request(batch, number, start, F)
        live, extent = live_tiles(batch, request, most_parts, F), extent_of(batch, request, most_parts, F)
        if F.segmented:
            cuts = cut_request(request, most_parts, stretch.size >> stretch.bits, F)
        while here < gl.minimum(position + extent, stretch.end):
            index, steps = quotient(here - position, request.steps + 1), request.steps
            tile_first = position + index * (steps + 1)
            after_tile = tile_first + steps + 1
            if index >= live:
                index, steps, tile_first, after_tile = here - position - live * steps, 1, here, here + 1
            row_tile = quotient(index, batch.kv_heads)
            tile = Tile(request, row_tile, index - row_tile * batch.kv_heads, index < live, tile_first, steps)
            if not F.segmented:
                count = _deal_run(jobs, count, batch, stretch, tile, part_jobs, F)
            else:
                count = _deal_segments(jobs, count, batch, stretch, tile, cuts, slot, part_jobs, F)
            here = after_tile
        position += extent
        if F.segmented:
            slot += slots_of(batch, request, cuts, most_parts, F)
        if batch.lengths.cu_seqlens_q is not None:
            start += request.length
        number += 1
    if F.segmented:
        gl.store(part_count, slot, (stretch.end == stretch.total) & (stretch.first < gl.maximum(stretch.end, 1)))
    _post(jobs, count, gl.zeros([RECORD], gl.int32, by_lane()), F)
    _start_merge()
    if gl.program_id(0) == gl.num_programs(0) - 1:  # this kernel must not end before a pass ahead of it
        gdc_wait()
