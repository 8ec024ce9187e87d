"""The rows of a block's tokens, one after another, on their way through a ring in shared memory.

A token's rows are its summands, prefix, addend and frozen rows. The loader runs ahead as far as there are free slots,
into later tokens too.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from plait.core.hopper.primitives import allocate_barriers, start_pointer_copy, unswizzled
from plait.core.portable.launch import follow_previous_kernel, static_padded
from plait.core.portable.views import at
from plait.residual.hopper.rows import RUN, columns_of, count_tiles, prefetch_row, tile_start
from plait.residual.portable.operands import Sources, frozen_row


class Ring(NamedTuple):
    slots: gl.shared_memory_descriptor
    ready: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class Cursor(NamedTuple):
    slot: gl.tensor
    lap: gl.tensor  # 0 or 1


@gluon.jit
def make_ring(DTYPE: gl.constexpr, DEPTH: gl.constexpr, HIDDEN: gl.constexpr) -> Ring:
    """For the loader's warps to call."""
    SIZE: gl.constexpr = static_padded(HIDDEN)
    slots = gl.allocate_shared_memory(DTYPE, [DEPTH, SIZE], unswizzled(1))
    ring = Ring(slots, allocate_barriers(DEPTH), allocate_barriers(DEPTH))
    for slot in gl.static_range(DEPTH):  # in pairs, since the warps meet between two writes to one allocation
        mbarrier.init(ring.ready.index(slot), count=32 * gl.num_warps())  # each thread's copies arrive for themselves
        mbarrier.init(ring.empty.index(slot), count=1)
    return ring


@gluon.jit
def first_cursor() -> Cursor:
    return Cursor(gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def _next(ring: Ring, cursor: Cursor) -> Cursor:
    wraps = cursor.slot + 1 == ring.slots.shape[0]
    return Cursor(gl.where(wraps, 0, cursor.slot + 1), cursor.lap ^ wraps.to(gl.int32))


@gluon.jit
def prefetch_token(sources: Sources, count: gl.tensor, HIDDEN: gl.constexpr) -> None:
    """Asks for the rows of the block's first token, into L2."""
    token = gl.program_id(0)
    if len(sources.summands) == 0:  # or the prefix may be another GPU's, which L2 does not hold
        prefetch_row(at(sources.prefix, (token,)), 1, HIDDEN)
    if sources.addend is not None:
        prefetch_row(at(sources.addend, (token,)), 1, HIDDEN)
    for row in range(count):
        prefetch_row(frozen_row(sources.frozen, token, row), 1, HIDDEN)


@gluon.jit
def _load_row(ring: Ring, cursor: Cursor, start: gl.tensor, HIDDEN: gl.constexpr) -> Cursor:
    SIZE: gl.constexpr = ring.slots.shape[1]
    WIDTH: gl.constexpr = 32 * gl.num_warps() * RUN
    columns = gl.arange(0, SIZE, gl.BlockedLayout([RUN], [32], [gl.num_warps()], [0]))
    cells = start + columns % WIDTH + columns // WIDTH * WIDTH  # so that a thread's are one address and constants
    mbarrier.wait(ring.empty.index(cursor.slot), cursor.lap ^ 1)
    start_pointer_copy(ring.slots.index(cursor.slot), cells, columns < HIDDEN)
    async_copy.mbarrier_arrive(ring.ready.index(cursor.slot), increment_count=False)
    return _next(ring, cursor)


@gluon.jit
def load_rows(ring: Ring, sources: Sources, tokens: gl.tensor, count: gl.tensor, HIDDEN: gl.constexpr) -> None:
    """The loader's partition."""
    follow_previous_kernel()
    cursor = first_cursor()
    for token in range(gl.program_id(0), tokens, gl.num_programs(0)):
        for summand in gl.static_range(len(sources.summands)):
            cursor = _load_row(ring, cursor, at(sources.summands[summand], (token,)), HIDDEN)
        cursor = _load_row(ring, cursor, at(sources.prefix, (token,)), HIDDEN)
        if sources.addend is not None:
            cursor = _load_row(ring, cursor, at(sources.addend, (token,)), HIDDEN)
        for row in range(count):
            cursor = _load_row(ring, cursor, frozen_row(sources.frozen, token, row), HIDDEN)


@gluon.jit
def read_rows(ring: Ring, cursor: Cursor, ROWS: gl.constexpr, HIDDEN: gl.constexpr) -> gl.tuple:
    """Waits for these many rows, from the cursor on. A thread's copies arrive in order, so the last stands for all."""
    last = cursor
    for _later in gl.static_range(ROWS - 1):
        last = _next(ring, last)
    mbarrier.wait(ring.ready.index(last.slot), last.lap)
    rows: gl.tuple = ()
    for _ in gl.static_range(ROWS):
        slot = ring.slots.index(cursor.slot)
        row: gl.tuple = ()
        for tile in gl.static_range(count_tiles(HIDDEN, gl.num_warps())):
            columns = columns_of(tile, HIDDEN)
            row += (slot.slice(tile_start(tile, gl.num_warps()), columns.numel).load(columns.type.layout),)
        rows += (row,)
        cursor = _next(ring, cursor)
    return rows


@gluon.jit
def release_rows(ring: Ring, cursor: Cursor, ROWS: gl.constexpr) -> Cursor:
    """One thread does it for all, so the warps must have met since they read those rows."""
    for _ in gl.static_range(ROWS):
        mbarrier.arrive(ring.empty.index(cursor.slot))
        cursor = _next(ring, cursor)
    return cursor
