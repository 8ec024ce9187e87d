"""A job is a tile of one request's rows under one KV head, and some steps of keys.

These functions are elementwise, so Triton and Gluon kernels call them alike, on one request or on many. Keys are
numbered along a row of the page table, or of k.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.portable.ragged import clamp
from plait.core.portable.views import fetch
from plait.softmax.portable.spans import Lengths, key_span, shorten, visible

RECORD = tl.constexpr(32)  # int32 entries that a job takes in memory
WHOLE = tl.constexpr(-1)  # the slot of a job that has all the keys of its rows


class Batch(NamedTuple):
    lengths: Lengths
    requests: tl.tensor
    tokens: tl.tensor
    kv_heads: tl.tensor
    capacity: tl.tensor  # the most keys that a request can have
    left: tl.tensor
    right: tl.tensor
    least: tl.tensor  # this launch takes the requests that use from `least` to `most` queries
    most: tl.tensor


class Request(NamedTuple):
    """Requests -1 and `batch.requests` stand for the rows before and after the real ones."""

    number: tl.tensor
    start: tl.tensor
    length: tl.tensor
    used: tl.tensor
    broken: tl.tensor
    key_start: tl.tensor
    key_count: tl.tensor
    seen_first: tl.tensor
    seen_end: tl.tensor
    key: tl.tensor  # where its first step starts
    steps: tl.tensor  # at least 1
    tiles: tl.tensor  # for each KV head; none if another launch takes it


class Job(NamedTuple):
    steps: tl.tensor  # 0 says that the work is done
    key: tl.tensor
    clear_first: tl.tensor  # every row sees these keys, so steps among them need no mask
    clear_end: tl.tensor
    key_start: tl.tensor
    key_count: tl.tensor
    shift: tl.tensor  # the position of the request's first query
    offset: tl.tensor  # the tile's first row, within the request
    seen_first: tl.tensor  # some query of the request sees these keys. No others are read
    seen_end: tl.tensor
    key_row: tl.tensor  # of the table, or of k
    head: tl.tensor
    row: tl.tensor  # of q
    start: tl.tensor
    length: tl.tensor
    used: tl.tensor
    request: tl.tensor
    broken: tl.tensor
    slot: tl.tensor  # of its partial result. A tile's parts have consecutive slots
    part: tl.tensor
    parts: tl.tensor


FIELDS = tl.constexpr(len(Job._fields))
STEPS, KEY, SLOT, PART = (tl.constexpr(Job._fields.index(field)) for field in ("steps", "key", "slot", "part"))


@triton.jit
def as_job(x: tl.tuple) -> Job:
    return Job(
        x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9], x[10],
        x[11], x[12], x[13], x[14], x[15], x[16], x[17], x[18], x[19], x[20],
    )  # fmt: skip


@triton.jit
def in_slot(job: Job, slot: tl.tensor) -> Job:
    return as_job(job[:SLOT] + (slot,) + job[SLOT + 1 :])


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def boundary(batch: Batch, number: tl.tensor) -> tl.tensor:
    """A request starts at the largest of these up to its own, so no two overlap, whatever `cu_seqlens_q` holds."""
    if batch.lengths.cu_seqlens_q is None:
        return 0 * number
    else:
        listed = (number >= 0) & (number <= batch.requests)
        return clamp(fetch(batch.lengths.cu_seqlens_q, (number,), listed), batch.tokens)


@triton.jit
def _step_start(key: tl.tensor, key_start: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Steps are aligned with the pages, or else with the request's first key."""
    return key - ((key - key_start if F.page_size is None else key) & (F.keys - 1))


@triton.jit
def read_request(batch: Batch, number: tl.tensor, start: tl.tensor, F: tl.constexpr) -> Request:
    real, lengths = (number >= 0) & (number < batch.requests), batch.lengths
    if lengths.cu_seqlens_q is None:
        length, valid = tl.where(real, batch.tokens, 0), real
    else:
        own_start = fetch(lengths.cu_seqlens_q, (number,), real)
        own_end = fetch(lengths.cu_seqlens_q, (number + 1,), number < batch.requests)
        own_end = tl.where(number < batch.requests, own_end, batch.tokens)
        end = tl.where(number <= batch.requests, tl.maximum(start, clamp(own_end, batch.tokens)), start)
        length, valid = end - start, (start == own_start) & (end == own_end)
    used, valid = shorten(length, valid, lengths.seqused_q, number, real)
    used = tl.where(real, used, 0)
    key_start, key_count, keys_valid = key_span(lengths, number, real, batch.capacity)
    valid &= keys_valid
    key_start, key_count = key_start + 0 * number, tl.where(valid & (used > 0), key_count, 0)

    first = key_start + visible(key_count - used, key_count, batch.left, batch.right, F.chunk)[0]
    end = key_start + key_count  # the last query sees the last key
    key = _step_start(first, key_start, F)
    steps = tl.maximum((end - key + F.keys - 1) // F.keys, 1)
    tiles = tl.where((used >= batch.least) & (used <= batch.most), (length * F.group + F.rows - 1) // F.rows, 0)
    return Request(number, start, length, used, real & ~valid, key_start, key_count, first, end, key, steps, tiles)


@triton.jit
def make_job(
    batch: Batch,
    request: Request,
    tile: tl.tensor,
    head: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    slot: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    F: tl.constexpr,
) -> Job:
    """Those of the request's steps from `first_step` to `end_step` that the tile sees, or else one step of nothing."""
    offset, shift, origin = tile * F.rows, request.key_count - request.used, request.key_start
    first_token, last_token = offset // F.group, tl.minimum((offset + F.rows - 1) // F.group, request.used - 1)
    first, clear_end = visible(first_token + shift, request.key_count, batch.left, batch.right, F.chunk)
    clear_first, end = visible(last_token + shift, request.key_count, batch.left, batch.right, F.chunk)
    key = tl.maximum(_step_start(origin + first, origin, F), request.key + first_step * F.keys)
    end_key = tl.minimum(origin + end, request.key + end_step * F.keys)
    sees = (first_token < request.used) & (first < end) & (key < end_key)

    real = (request.number >= 0) & (request.number < batch.requests)
    number = tl.where(real, request.number, 0)
    return Job(
        tl.where(sees, (end_key - key + F.keys - 1) // F.keys, 1),
        key,
        origin + clear_first,
        tl.where(sees, origin + clear_end, 0),
        origin,
        tl.where(sees, request.key_count, 0),
        shift,
        offset,
        request.seen_first,
        tl.where(sees, request.seen_end, 0),
        number if batch.lengths.cu_seqlens_k is None else 0 * number,
        head,
        number if batch.lengths.cu_seqlens_q is None else 0 * number,
        request.start,
        request.length,
        request.used,
        number,
        request.broken.to(tl.int32),
        tl.where(parts > 1, slot, WHOLE),
        part,
        parts,
    )


@triton.jit
def has_idle_rows(job: Job) -> tl.tensor:
    """Whether some may be padding or see no key. They give 0, even if a value that other rows see is not finite."""
    return (job.used < job.length) | (job.shift < 0)


@triton.jit
def locate_rows(job: Job, rows: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """(token within the request, query head) of some of a job's rows."""
    row = (job.offset + rows).to(tl.uint32)
    return (row // F.group).to(tl.int32), job.head * F.group + (row % F.group).to(tl.int32)
