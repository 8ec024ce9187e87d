"""The rows of a block's tokens, one after another, on their way through a ring in shared memory.

A token's rows are its summands, prefix, addend and frozen rows. Each is a group of asynchronous copies, and the ring
is always full: a slot that has been read is refilled at once, with the next token's rows if need be.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from plait.core.hopper.primitives import start_pointer_copy, unswizzled
from plait.core.portable.prefetch import prefetch
from plait.core.portable.views import at
from plait.residual.hopper.rows import RUN, columns_of, count_tiles, tile_start
from plait.residual.portable.operands import Sources, frozen_row


class Cursor(NamedTuple):
    slot: gl.tensor  # of the oldest row, which is the next to be read and refilled
    token: gl.tensor  # and which row goes there then
    row: gl.tensor  # the first frozen row is 0, and those before it are negative


@gluon.constexpr_function
def _slot_size(hidden: int, warps: int) -> int:
    return max(1 << (hidden - 1).bit_length(), 32 * warps * RUN.value)


@gluon.jit
def allocate_ring(DTYPE: gl.constexpr, DEPTH: gl.constexpr, HIDDEN: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [DEPTH, _slot_size(HIDDEN, gl.num_warps())], unswizzled(1))


@gluon.jit
def _row_start(sources: Sources, token: gl.tensor, row: gl.tensor) -> gl.tensor:
    PREFIX: gl.constexpr = -1 if sources.addend is None else -2
    start = gl.where(row == PREFIX, at(sources.prefix, (token,)), frozen_row(sources.frozen, token, row))
    if sources.addend is not None:
        start = gl.where(row == -1, at(sources.addend, (token,)), start)
    for index in gl.static_range(len(sources.summands)):
        start = gl.where(row == PREFIX - len(sources.summands) + index, at(sources.summands[index], (token,)), start)
    return start


@gluon.jit
def _first_row(sources: Sources) -> gl.tensor:
    return gl.to_tensor((-1 if sources.addend is None else -2) - len(sources.summands))


@gluon.jit
def first_cursor(sources: Sources) -> Cursor:
    return Cursor(gl.to_tensor(0), gl.program_id(0), _first_row(sources))


@gluon.jit
def prefetch_token(sources: Sources, count: gl.tensor, HIDDEN: gl.constexpr) -> None:
    """Asks for all rows of the block's first token, into L2."""
    for row in range(_first_row(sources), count):
        prefetch(_row_start(sources, gl.program_id(0), row), 2 * HIDDEN, False)


@gluon.jit
def refill(
    ring: gl.shared_memory_descriptor,
    cursor: Cursor,
    sources: Sources,
    tokens: gl.tensor,
    count: gl.tensor,
    HIDDEN: gl.constexpr,
) -> Cursor:
    """Starts the next row's copy into the oldest slot. After the last token, the group is empty."""
    if cursor.token < tokens:
        # One copy for the whole slot: Triton would put a barrier between those of its tiles.
        SIZE: gl.constexpr = ring.shape[1]
        columns = gl.arange(0, SIZE, gl.BlockedLayout([RUN], [32], [gl.num_warps()], [0]))
        cells = _row_start(sources, cursor.token, cursor.row) + columns
        start_pointer_copy(ring.index(cursor.slot), cells, columns < HIDDEN)
    async_copy.commit_group()
    ends_token = cursor.row + 1 == count
    return Cursor(
        gl.where(cursor.slot + 1 == ring.shape[0], 0, cursor.slot + 1),
        gl.where(ends_token, cursor.token + gl.num_programs(0), cursor.token),
        gl.where(ends_token, _first_row(sources), cursor.row + 1),
    )


@gluon.jit
def read_oldest(
    ring: gl.shared_memory_descriptor, cursor: Cursor, ROWS: gl.constexpr, HIDDEN: gl.constexpr
) -> gl.tuple:
    """Waits for these many rows. Each needs a `refill` before the next call."""
    DEPTH: gl.constexpr = ring.shape[0]
    async_copy.wait_group(DEPTH - ROWS)
    rows: gl.tuple = ()
    for ahead in gl.static_range(ROWS):
        slot = ring.index(gl.where(cursor.slot < DEPTH - ahead, ahead, ahead - DEPTH) + cursor.slot)
        row: gl.tuple = ()
        for tile in gl.static_range(count_tiles(HIDDEN, gl.num_warps())):
            columns = columns_of(tile, HIDDEN)
            row += (slot.slice(tile_start(tile, gl.num_warps()), columns.numel).load(columns.type.layout),)
        rows += (row,)
    return rows
