"""Lists the wide kernel's jobs on the device, in the order in which blocks should claim them.

Requests with more keys go first. Within a request, heads go in sections whose keys and values fit in L2, and within a
section the last tiles go first, since under a causal mask they are the longest. A request's keys are split if one of
its tiles is at least twice a block's fair share of the batch. So all parts together are no more than the blocks,
or in a form with segments than CHAIN_LEAVES for every two blocks.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from plait.core.portable.launch import kernel
from plait.softmax.hopper.chains import LEAST_LINK, count_leaves
from plait.softmax.hopper.jobs import FIELDS, RECORD, Batch, Request, boundary, larger, make_job, read_request
from plait.softmax.hopper.segments import LEAF_STEPS
from plait.softmax.portable.spans import Lengths

# The header that comes before the jobs.
NEXT_JOB, JOB_COUNT, PART_COUNT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
WRITTEN_TOGETHER = tl.constexpr(128)
LEAST_PART = tl.constexpr(8)  # steps. A part's fp32 result takes about as long to write and merge as four

_SCAN = tl.constexpr(128)
_L2_BYTES = tl.constexpr(24 << 20)  # each half of the 50 MB keeps its own copy of what its processors read


@triton.jit
def _read_requests(batch: Batch, first: tl.tensor, earliest: tl.tensor, F: tl.constexpr) -> Request:
    numbers = first + tl.arange(0, _SCAN)
    starts = tl.associative_scan(tl.maximum(boundary(batch, numbers), earliest), 0, larger)
    return read_request(batch, numbers, starts, F)


@triton.jit
def _count_parts(
    request: Request, fair_share: tl.tensor, leaves: tl.tensor, most_parts: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    shares = (request.steps / fair_share).to(tl.int32)
    parts = tl.where(shares > 1, leaves, 1) if F.segmented else tl.minimum(shares, request.steps // LEAST_PART)
    return tl.maximum(tl.minimum(parts, most_parts), 1)


@kernel
def plan_kernel(
    plan: tl.tensor,
    part_jobs: tl.tensor,
    lengths: Lengths,
    requests: int,
    tokens: int,
    kv_heads: int,
    capacity: int,
    left: int,
    right: int,
    least: int,
    leads: int,
    blocks: int,
    most_parts: int,
    most_leaves: int,
    F: tl.constexpr,
) -> None:
    batch, number = (
        Batch(lengths, requests, tokens, kv_heads, capacity, left, right, least, tokens),
        tl.program_id(0) - 1,
    )
    if leads:
        gdc_wait()
    gdc_launch_dependents()

    work, start, earliest = 0.0, 0, 0
    for first in range(-1, requests + 1, _SCAN):
        others = _read_requests(batch, first, earliest, F)
        work += tl.sum(others.tiles.to(tl.float32) * others.steps)
        start, earliest = start + tl.sum(tl.where(others.number == number, others.start, 0)), tl.max(others.start)
    fair_share = tl.maximum(work * kv_heads / blocks * 0.9999, 1.0)  # so that rounding loses no exact multiple
    own = read_request(batch, number, start, F)
    leaves = count_leaves(own, kv_heads, blocks, most_leaves, F)
    parts = _count_parts(own, fair_share, leaves, most_parts, F)
    share = tl.cdiv(own.steps, parts)

    jobs_before, slots_before, all_jobs, all_slots, earliest = 0, 0, 0, 0, 0
    for first in range(-1, requests + 1, _SCAN):
        others = _read_requests(batch, first, earliest, F)
        their_parts = _count_parts(
            others, fair_share, count_leaves(others, kv_heads, blocks, most_leaves, F), most_parts, F
        )
        their_share, jobs = tl.cdiv(others.steps, their_parts), others.tiles * their_parts * kv_heads
        slots = tl.where(their_parts > 1, jobs, 0)
        ahead = (their_share > share) | ((their_share == share) & (others.number < number))
        jobs_before += tl.sum(tl.where(ahead, jobs, 0))
        slots_before += tl.sum(tl.where(ahead, slots, 0))
        all_jobs, all_slots, earliest = all_jobs + tl.sum(jobs), all_slots + tl.sum(slots), tl.max(others.start)
    if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        tl.store(plan + NEXT_JOB, blocks)  # a block's first job is the one with its own number
        tl.store(plan + JOB_COUNT, all_jobs)
        tl.store(plan + PART_COUNT, all_slots)

    STEP_BYTES: tl.constexpr = F.keys * (F.dim + F.value_dim) * (1 if F.fp8 else 2)
    section = tl.cdiv(kv_heads, tl.cdiv(kv_heads, tl.maximum(_L2_BYTES // STEP_BYTES // own.steps, 1)))
    for_head = own.tiles * parts
    for first in range(tl.program_id(1) * WRITTEN_TOGETHER, for_head * kv_heads, tl.num_programs(1) * WRITTEN_TOGETHER):
        ranks = first + tl.arange(0, WRITTEN_TOGETHER)
        listed = ranks < for_head * kv_heads
        first_head = ranks // (section * for_head) * section
        rank, heads = ranks - first_head * for_head, tl.maximum(tl.minimum(section, kv_heads - first_head), 1)
        head, tile, part = first_head + rank % heads, own.tiles - 1 - rank // heads // parts, rank // heads % parts
        records = plan + (1 + jobs_before + ranks).to(tl.int64) * RECORD
        slot = slots_before + (head * own.tiles + tile) * parts + part
        first_step, size = 0, share
        if F.segmented:  # leaves share out what the tile sees, and the first slots are for chains
            whole = make_job(batch, own, tile, head, 0, own.steps, slot, 0, 1, F)
            first_step, leaf = (whole.key - own.key) // F.keys, tl.maximum(tl.cdiv(whole.steps, leaves), LEAST_LINK)
            size = tl.where(parts > 1, leaf, whole.steps)
            tl.store(records + LEAF_STEPS, leaf, listed)
        first_step += part * size
        job = make_job(
            batch, own, tile, head, first_step, first_step + size, slot + F.segmented * blocks, part, parts, F
        )
        for field in tl.static_range(FIELDS):
            tl.store(records + field, job[field], listed)
            tl.store(part_jobs + slot * RECORD + field, job[field], listed & (parts > 1))
    if (leads == 0) & (number == -1):  # it must not end before the pass ahead of it
        gdc_wait()
