"""Rings in shared memory, through which a block's warps hand each other jobs and tiles.

Each side counts the entries that it has handled. A tile is kept as strips of columns, 128 bytes wide if it can be.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from plait.core.hopper.primitives import allocate_barriers, reinterpret, set_barriers, swizzled, uniform, unswizzled
from plait.softmax.hopper.jobs import FIELDS, RECORD, Job, as_job

_JOB_SLOTS = gl.constexpr(4)


class Ring(NamedTuple):
    memory: gl.shared_memory_descriptor
    ready: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Rings(NamedTuple):
    jobs: Ring
    # For each job, whether its result is NaN. Final once its last values are ready.
    spoiled: gl.shared_memory_descriptor
    q: Ring
    k: Ring
    v: Ring


@gluon.constexpr_function
def strip_width(dim: int, dtype: gl.dtype) -> int:
    return 128 if dtype.primitive_bitwidth == 8 and dim % 128 == 0 else 64


@gluon.jit
def make_ring(memory: gl.shared_memory_descriptor, SLOTS: gl.constexpr) -> Ring:
    return Ring(memory, allocate_barriers(SLOTS), allocate_barriers(SLOTS))


@gluon.jit
def open_ring(ring: Ring, READERS: gl.constexpr, WRITERS: gl.constexpr = 1) -> None:
    set_barriers(ring.ready, WRITERS)
    set_barriers(ring.empty, READERS)


@gluon.jit
def tile_ring(DTYPE: gl.constexpr, SLOTS: gl.constexpr, ROWS: gl.constexpr, DIM: gl.constexpr) -> Ring:
    WIDTH: gl.constexpr = strip_width(DIM, DTYPE)
    LAYOUT: gl.constexpr = swizzled(WIDTH, DTYPE.primitive_bitwidth)
    return make_ring(gl.allocate_shared_memory(DTYPE, [SLOTS * DIM // WIDTH, ROWS, WIDTH], LAYOUT), SLOTS)


@gluon.jit
def make_rings(q: Ring, k: Ring, v: Ring) -> Rings:
    jobs = make_ring(gl.allocate_shared_memory(gl.int32, [_JOB_SLOTS, RECORD], unswizzled(1)), _JOB_SLOTS)
    return Rings(jobs, gl.allocate_shared_memory(gl.int32, [_JOB_SLOTS, 1], unswizzled(1)), q, k, v)


@gluon.jit
def open_rings(rings: Rings, READERS: gl.constexpr, WRITERS: gl.constexpr) -> None:
    """So many use each entry of keys or values. Two partitions that multiply and three that load read each job."""
    open_ring(rings.jobs, 5)
    open_ring(rings.q, 1)
    open_ring(rings.k, READERS, WRITERS)
    open_ring(rings.v, READERS, WRITERS)


@gluon.jit
def await_opening(F: gl.constexpr, OPENER: gl.constexpr = False) -> None:
    """For rings that one of four single warps opens. Each of them calls this once, and so does each group.

    The single warps do not wait for a group. Triton numbers its own barriers from 0.
    """
    GROUPS: gl.constexpr = "14, 416;" if F.latent else "14, 288;"
    WAIT: gl.constexpr = "bar.sync 15, 128;" if gl.num_warps() == 1 else "bar.sync " + GROUPS
    ASM: gl.constexpr = ("bar.arrive " + GROUPS if OPENER else "") + WAIT + " mov.b32 $0, 0;"
    gl.inline_asm_elementwise(ASM, "=r,~{memory}", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _position(ring: Ring, count: gl.tensor) -> gl.tuple:
    SLOTS: gl.constexpr = ring.ready.shape[0]
    count = gl.to_tensor(count).to(gl.uint32)
    return (count % SLOTS).to(gl.int32), (count // SLOTS & 1).to(gl.int32)


@gluon.jit
def slot_of(ring: Ring, count: gl.tensor) -> gl.tensor:
    return _position(ring, count)[0]


@gluon.jit
def reserve(ring: Ring, count: gl.tensor) -> gl.tensor:
    """Waits until an entry may be written, and returns its slot."""
    slot, lap = _position(ring, count)
    mbarrier.wait(ring.empty.index(slot), lap ^ 1)
    return slot


@gluon.jit
def acquire(ring: Ring, count: gl.tensor) -> gl.tensor:
    """Waits until an entry may be read, and returns its slot."""
    slot, lap = _position(ring, count)
    mbarrier.wait(ring.ready.index(slot), lap)
    return slot


@gluon.jit
def release(ring: Ring, count: gl.tensor) -> None:
    mbarrier.arrive(ring.empty.index(slot_of(ring, count)))


@gluon.jit
def strip_of(ring: Ring, slot: gl.tensor, strip: gl.tensor) -> gl.shared_memory_descriptor:
    STRIPS: gl.constexpr = ring.memory.shape[0] // ring.ready.shape[0]
    return ring.memory.index(slot * STRIPS + strip)


@gluon.jit
def joined_strip(ring: Ring, slot: gl.tensor, STRIP: gl.constexpr, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    """Of a 16-bit tile, whose strips are joined into those of WIDTH columns. That must be a power of two."""
    SHAPE: gl.constexpr = [ring.memory.shape[0] * 64 // WIDTH, ring.memory.shape[1], WIDTH]
    joined = reinterpret(ring.memory, ring.memory.dtype, SHAPE, swizzled(64))
    return strip_of(Ring(joined, ring.ready, ring.empty), slot, STRIP)


@gluon.jit
def tile_of(ring: Ring, slot: gl.tensor) -> gl.shared_memory_descriptor:
    return joined_strip(ring, slot, 0, ring.memory.shape[0] // ring.ready.shape[0] * 64)


@gluon.jit
def rows_of_strip(
    ring: Ring, slot: gl.tensor, STRIP: gl.constexpr, piece: gl.tensor, ROWS: gl.constexpr, BOX: gl.constexpr = False
) -> gl.shared_memory_descriptor:
    """One of the pieces of ROWS rows that a strip falls into. With BOX it has the four axes of a cache."""
    STRIPS: gl.constexpr = ring.memory.shape[0] // ring.ready.shape[0]
    PIECES: gl.constexpr = ring.memory.shape[1] // ROWS
    COUNT: gl.constexpr = ring.memory.shape[0] * PIECES
    WIDTH: gl.constexpr = ring.memory.shape[2]
    DTYPE: gl.constexpr = ring.memory.dtype
    LAYOUT: gl.constexpr = swizzled(WIDTH, DTYPE.primitive_bitwidth, 4 if BOX else 2)
    if BOX:
        pieces = reinterpret(ring.memory, DTYPE, [COUNT, 1, ROWS, 1, WIDTH], LAYOUT)
    else:
        pieces = reinterpret(ring.memory, DTYPE, [COUNT, ROWS, WIDTH], LAYOUT)
    return pieces.index((slot * STRIPS + STRIP) * PIECES + piece)


@gluon.jit
def as_boxes(memory: gl.shared_memory_descriptor, GROUP: gl.constexpr) -> gl.shared_memory_descriptor:
    """Strips of 64 rows, with the four axes of q."""
    COUNT: gl.constexpr = memory.numel // 4096
    return reinterpret(memory, memory.dtype, [COUNT, 1, 64 // GROUP, GROUP, 64], swizzled(64, 16, 4))


@gluon.constexpr_function
def by_lane(warps: int = 1) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def entry_of(record: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    return gl.sum(gl.where(gl.arange(0, RECORD, record.type.layout) == INDEX, record, 0), 0)


@gluon.jit
def with_entry(record: gl.tensor, INDEX: gl.constexpr, value: gl.tensor) -> gl.tensor:
    return gl.where(gl.arange(0, RECORD, by_lane()) == INDEX, value, record)


@gluon.jit
def record_of(job: Job) -> gl.tensor:
    record = gl.zeros([RECORD], gl.int32, by_lane())
    for field in gl.static_range(FIELDS):
        record = with_entry(record, field, job[field])
    return record


@gluon.jit
def post_job(jobs: Ring, count: gl.tensor, record: gl.tensor) -> None:
    slot = reserve(jobs, count)
    jobs.memory.index(slot).store(record)
    mbarrier.arrive(jobs.ready.index(slot))


@gluon.jit
def read_entry(jobs: Ring, count: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.BlockedLayout([RECORD], [32], [gl.num_warps()], [0])
    return entry_of(jobs.memory.index(slot_of(jobs, count)).load(LAYOUT), INDEX)


@gluon.jit
def read_job(jobs: Ring, count: gl.tensor) -> Job:
    """Loads only the fields that are used. To read a job again later takes fewer registers than to keep it."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([RECORD], [32], [gl.num_warps()], [0])
    record = jobs.memory.index(slot_of(jobs, count)).load(LAYOUT)
    values: gl.tuple = ()
    for field in gl.static_range(FIELDS):
        value = entry_of(record, field)
        values += (uniform(value) if field < 4 else value,)
    return as_job(values)


@gluon.jit
def await_job(jobs: Ring, count: gl.tensor) -> gl.tensor:
    """Returns the job's steps, which are 0 if there are no more jobs."""
    acquire(jobs, count)
    return read_job(jobs, count).steps


@gluon.jit
def is_spoiled(rings: Rings, count: gl.tensor) -> gl.tensor:
    return gl.sum(rings.spoiled.index(slot_of(rings.jobs, count)).load(by_lane(gl.num_warps())), 0) != 0
