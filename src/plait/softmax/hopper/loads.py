"""The warps that fill the rings of queries, keys and values. Each works alone.

A step of keys comes by the copy engine if the request sees all of it, and pages allow. Otherwise the warp copies it row
by row, with zeros for the rows that the request does not see, which may hold NaN.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from plait.core.hopper.primitives import column_index, start_copy, start_pointer_copy
from plait.core.portable.views import at, fetch
from plait.softmax.hopper.forms import Keys, Queries
from plait.softmax.hopper.fp8 import widen_half
from plait.softmax.hopper.jobs import Job, Request, locate_rows
from plait.softmax.hopper.rings import (
    Ring,
    Rings,
    as_boxes,
    await_job,
    by_lane,
    read_job,
    release,
    reserve,
    rows_of_strip,
    slot_of,
)

_LANES = gl.constexpr(32)
_PASS = gl.constexpr(16)  # rows whose addresses a lane holds at a time
_LEAD = gl.constexpr(3)  # steps before a job's end at which the next is claimed
_ABSENT = gl.constexpr(-1)  # the page of a key that is not read


@gluon.constexpr_function
def _copy_layout(width: int, dtype: gl.dtype) -> gl.BlockedLayout:
    run = 128 // dtype.primitive_bitwidth
    return gl.BlockedLayout([1, run], [32 * run // width, width // run], [1, 1], [1, 0])


@gluon.jit
def _copy_rows(
    ring: Ring,
    slot: gl.tensor,
    group: gl.tensor,
    starts: gl.tensor,
    wanted: gl.tensor,
    FIRST_STRIP: gl.constexpr,
    DIM: gl.constexpr,
) -> None:
    """Starts to copy a group of 32 rows, or a whole tile if it is smaller. Each lane knows where one row starts."""
    WIDTH: gl.constexpr = ring.memory.shape[2]
    LAYOUT: gl.constexpr = _copy_layout(WIDTH, ring.memory.dtype)
    PASS: gl.constexpr = min(_PASS, ring.memory.shape[1])
    PASSES: gl.constexpr = min(_LANES, ring.memory.shape[1]) // PASS
    addresses = gl.where(wanted, starts.to(gl.int64), 0)
    for turn in gl.static_range(PASSES):
        shared = gl.gather(addresses, turn * PASS + gl.arange(0, PASS, gl.SliceLayout(1, LAYOUT)), 0)
        rows = gl.multiple_of(shared.to(starts.dtype), 16)[:, None]
        present = shared[:, None] != 0
        for strip in gl.static_range(DIM // WIDTH):
            piece = rows_of_strip(ring, slot, FIRST_STRIP + strip, group * PASSES + turn, PASS)
            start_pointer_copy(piece, rows + (strip * WIDTH + column_index(WIDTH, LAYOUT)), present)


@gluon.jit
def _finish_copies(ring: Ring, slot: gl.tensor) -> None:
    async_copy.mbarrier_arrive(ring.ready.index(slot))  # holds the barrier until each lane's copies have landed
    mbarrier.arrive(ring.ready.index(slot))


@gluon.jit
def _copy_queries(ring: Ring, slot: gl.tensor, job: Job, first: gl.tensor, q: Queries, F: gl.constexpr) -> None:
    for group in range((ring.memory.shape[1] + _LANES - 1) // _LANES):
        token, head = locate_rows(job, first + group * _LANES + gl.arange(0, _LANES, by_lane()), F)
        index = (job.row, job.start + token, head)
        _copy_rows(ring, slot, group, at(q.cells, index), token < job.used, 0, F.dim)
        if F.latent:
            _copy_rows(ring, slot, group, at(q.latent, index), token < job.used, F.dim // 64, F.value_dim)
    _finish_copies(ring, slot)


@gluon.jit
def fill_queries(rings: Rings, count: gl.tensor, q: Queries, F: gl.constexpr) -> None:
    ROWS: gl.constexpr = rings.q.memory.shape[1]
    TILES: gl.constexpr = F.rows // ROWS
    job = read_job(rings.jobs, count)
    for tile in range(TILES):
        slot, first = reserve(rings.q, count * TILES + tile), tile * ROWS
        if q.boxes is None or job.offset + first + ROWS > job.used * F.group:
            _copy_queries(rings.q, slot, job, first, q, F)
        else:
            token, head = locate_rows(job, first, F)
            ready = rings.q.ready.index(slot)
            mbarrier.expect(ready, 2 * ROWS * F.dim)
            strips = as_boxes(rings.q.memory, F.group)
            for strip in gl.static_range(F.dim // 64):
                piece = strips.index(slot * (F.dim // 64) + strip)
                start_copy(q.boxes, [job.row, job.start + token, head, 64 * strip], ready, piece)


@gluon.jit
def _page_and_place(key: gl.tensor, F: gl.constexpr) -> gl.tuple:
    """(column of the table, row of the page)"""
    if F.page_size is None or F.page_size == 0:
        return 0 * key, key
    else:
        unsigned = key.to(gl.uint32)
        return (unsigned // F.page_size).to(gl.int32), (unsigned % F.page_size).to(gl.int32)


@gluon.jit
def _runs_of_keys(job: Job, first: gl.tensor, GROUP: gl.constexpr, F: gl.constexpr) -> gl.tuple:
    """(first key, whether any is seen) of a step's runs of keys that share a page: one for each lane."""
    offsets = (GROUP * _LANES + gl.arange(0, _LANES, by_lane())) * F.box
    keys = first + offsets
    return keys, (offsets < F.keys) & (gl.maximum(keys, job.seen_first) < gl.minimum(keys + F.box, job.seen_end))


@gluon.jit
def _look_up(x: Keys, job: Job, first: gl.tensor, F: gl.constexpr) -> gl.tuple:
    """The table's entry for each run of a step."""
    entries: gl.tuple = ()
    if x.table is not None:
        for group in gl.static_range((F.keys // F.box + _LANES - 1) // _LANES):
            keys, seen = _runs_of_keys(job, first, group, F)
            entries += (fetch(x.table, (job.key_row, _page_and_place(keys, F)[0]), seen),)
    return entries


@gluon.jit
def _bound_pages(x: Keys, job: Job, first: gl.tensor, entries: gl.tuple, F: gl.constexpr) -> gl.tuple:
    """(the pages of a step's runs, whether the table names one that the cache lacks)"""
    pages: gl.tuple = ()
    missing = gl.zeros([_LANES], gl.int32, by_lane())
    for group in gl.static_range(len(entries)):
        seen = _runs_of_keys(job, first, group, F)[1]
        exists = (entries[group] >= 0) & (entries[group] < x.page_count)
        pages += (gl.where(seen & exists, entries[group].to(gl.int32), _ABSENT),)
        missing |= (seen & ~exists).to(gl.int32)
    return pages, gl.max(missing, 0)


@gluon.jit
def _fill_by_boxes(
    ring: Ring, count: gl.tensor, x: Keys, job: Job, first: gl.tensor, pages: gl.tuple, F: gl.constexpr
) -> None:
    WIDTH: gl.constexpr = ring.memory.shape[2]
    STRIPS: gl.constexpr = ring.memory.shape[0] // ring.ready.shape[0]
    slot = reserve(ring, count)
    ready = ring.ready.index(slot)
    mbarrier.expect(ready, STRIPS * F.keys * WIDTH * ring.memory.dtype.primitive_bitwidth // 8)
    for box in gl.static_range(F.keys // F.box):
        page = job.key_row
        if x.table is not None:  # the copy engine gives zeros for an absent one
            page = gl.max(gl.where(gl.arange(0, _LANES, by_lane()) == box, pages[0], _ABSENT), 0)
        place = _page_and_place(first + box * F.box, F)[1]
        for strip in gl.static_range(STRIPS):
            piece = rows_of_strip(ring, slot, strip, box, F.box, True)
            start_copy(x.boxes, [page, place, job.head, strip * WIDTH], ready, piece)


@gluon.jit
def _locate_keys(x: Keys, job: Job, first: gl.tensor, pages: gl.tuple, group: gl.tensor, F: gl.constexpr) -> gl.tuple:
    """(where it starts, whether to read it) of each row in a group of 32."""
    offsets = group * _LANES + gl.arange(0, _LANES, by_lane())
    keys = first + offsets
    wanted = (keys >= job.seen_first) & (keys < job.seen_end)
    if x.table is None:
        return at(x.cells, (job.key_row, keys, job.head)), wanted
    else:
        page = pages[0] if F.box == 1 else gl.gather(pages[0], offsets // F.box, 0)
        for later in gl.static_range(1, len(pages)):
            page = gl.where(group == later, pages[later], page)
        return at(x.cells, (page, _page_and_place(keys, F)[1], job.head)), wanted & (page != _ABSENT)


@gluon.jit
def _fill_by_rows(
    ring: Ring,
    count: gl.tensor,
    x: Keys,
    job: Job,
    first: gl.tensor,
    pages: gl.tuple,
    PIECES: gl.constexpr,
    F: gl.constexpr,
    HALF: gl.constexpr = 0,
) -> None:
    DIM: gl.constexpr = ring.memory.shape[0] // ring.ready.shape[0] * ring.memory.shape[2]
    GROUPS: gl.constexpr = F.keys // _LANES // (1 + F.latent)
    for piece in range(PIECES):
        slot = reserve(ring, count * PIECES + piece)
        for group in range(HALF * GROUPS, (HALF + 1) * GROUPS):
            starts, wanted = _locate_keys(x, job, first, pages, group, F)
            _copy_rows(ring, slot, group, starts + piece * DIM, wanted, 0, DIM)
        _finish_copies(ring, slot)


@gluon.jit
def prefetch_keys(x: Keys, request: Request, head: gl.tensor, first: gl.tensor, F: gl.constexpr) -> None:
    """Each of 128 threads brings up to 256 bytes of a step's paged keys into L2, and their page into L1."""
    RUNS: gl.constexpr = max(F.dim * (1 if F.fp8 else 2) // 256, 1)
    ASM: gl.constexpr = """{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b32 $0, 0;
        @p ld.volatile.global.L2::256B.b32 $0, [$1]; }"""
    threads = gl.arange(0, 128, by_lane(gl.num_warps()))
    keys = first + threads // RUNS
    column, place = _page_and_place(keys, F)
    seen = (keys >= request.seen_first) & (keys < request.seen_end)
    page = fetch(x.table, (request.number, column), seen)
    starts = at(x.cells, (page, place, head)).to(gl.int64) + threads % RUNS * 256
    wanted = (seen & (page >= 0) & (page < x.page_count)).to(gl.int32)
    gl.inline_asm_elementwise(ASM, "=&r,l,r", [starts, wanted], gl.int32, is_pure=False, pack=1)


@gluon.jit
def load_keys(
    rings: Rings,
    keys: Keys,
    values: Keys,
    landing: Ring,
    hungry: gl.shared_memory_descriptor | None,
    VALUES: gl.constexpr,
    F: gl.constexpr,
) -> None:
    """Steps go to `landing`. If the ring has a wider dtype they land in halves, and each is widened as the next comes.

    There are two such warps, of which one has the VALUES. A latent head's bytes are mostly values, so then each takes
    half of the rows of both. F has the keys of an entry of `landing`. `hungry` hears when a job nears its end.
    """
    x, ring = values if VALUES else keys, rings.v if VALUES else rings.k
    SPLIT: gl.constexpr = ring.memory.shape[1] // landing.memory.shape[1]
    count, done = 0, 0
    while await_job(rings.jobs, count) > 0:
        job = read_job(rings.jobs, count)
        entries, spoiled = _look_up(x, job, job.key, F), job.broken
        for step in range(job.steps * SPLIT):
            if hungry is not None:
                mbarrier.arrive(hungry, pred=step == gl.maximum(job.steps - _LEAD, 0) * SPLIT)
            first, pages = job.key + step * F.keys, ()
            if x.table is not None:
                pages, missing = _bound_pages(x, job, first, entries, F)
                spoiled |= missing
            if x.boxes is None:
                entries = _look_up(x, job, first + F.keys, F)
            if VALUES:
                rings.spoiled.index(slot_of(rings.jobs, count)).store(gl.full([1], spoiled, gl.int32, by_lane()))
            if F.latent:
                _fill_by_rows(rings.k, done, keys, job, first, pages, 1, F, VALUES)
                _fill_by_rows(rings.v, done, values, job, first, pages, F.pieces, F, VALUES)
            elif x.boxes is None:
                _fill_by_rows(landing, done, x, job, first, pages, 1, F)
            elif (first >= job.seen_first) & (first + F.keys <= job.seen_end):
                _fill_by_boxes(landing, done, x, job, first, pages, F)
            else:
                _fill_by_rows(landing, done, x, job, first, pages, 1, F)
            if x.boxes is not None:  # not sooner, as the copy engine's fence would wait for it
                entries = _look_up(x, job, first + F.keys, F)
            if SPLIT > 1 and done > 0:
                widen_half(landing, ring, done - 1)
            done += 1
        release(rings.jobs, count)
        count += 1
    if SPLIT > 1 and done > 0:
        widen_half(landing, ring, done - 1)
