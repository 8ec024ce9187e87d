"""Streams a pool's states through shared memory in tiles, with a few lanes for each row."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from plait.core.hopper.primitives import column_index, for_columns, row_index
from plait.core.portable.prefetch import prefetch
from plait.core.portable.views import View, at
from plait.delta.hopper.records import piece
from plait.delta.hopper.stages import D

LANES = gl.constexpr(8)
BV = gl.constexpr(32)
STAGES = gl.constexpr(2)
PREFETCH = gl.constexpr(0)
STORE_POLICY = gl.constexpr("")


@gluon.constexpr_function
def by_row(dtype: gl.dtype, LANES: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 128 // dtype.primitive_bitwidth], [32 // LANES, LANES], [4, 1], [1, 0])


@gluon.jit
def cells(pool: View, origin: gl.tuple, step: gl.tensor, TILES: gl.constexpr) -> gl.tensor:
    """Pointers to the tile that comes at `step` among all of this block's."""
    LAYOUT: gl.constexpr = by_row(pool.base.dtype.element_ty, LANES)
    slot, first_head, first_row = origin
    corner = at(pool, (slot, first_head + step // TILES, first_row + step % TILES * BV))
    return corner + (row_index(BV, LAYOUT) * D + column_index(D, LAYOUT))


@gluon.jit
def ask_for_tile(
    tiles: gl.shared_memory_descriptor,
    pool: View,
    origin: gl.tuple,
    step: gl.tensor,
    TILES: gl.constexpr,
    MEMBERS: gl.constexpr,
) -> None:
    if step < TILES * MEMBERS:
        stage = tiles.index(step % tiles.shape[0])
        async_copy.async_copy_global_to_shared(stage, cells(pool, origin, step, TILES))
    async_copy.commit_group()


@gluon.jit
def prefetch_rows(
    pool: View,
    slots: View | None,
    request: gl.tensor,
    head: gl.tensor,
    row: gl.tensor,
    pool_size: gl.tensor,
    ROWS: gl.constexpr,
) -> None:
    """Rows of a state, from that head and row on. It may run while the kernel before still writes `slots`."""
    slot = request
    if slots is not None:
        slot = gl.load(at(slots, (request,)), volatile=True)
    BYTES: gl.constexpr = ROWS * D * pool.base.dtype.element_ty.primitive_bitwidth // 8
    prefetch(at(pool, (slot, head, row)), gl.where((slot >= 0) & (slot < pool_size), BYTES, 0))


@gluon.jit
def store_tile(pool: View, origin: gl.tuple, step: gl.tensor, TILES: gl.constexpr, state: gl.tensor) -> None:
    gl.store(cells(pool, origin, step, TILES), state.to(pool.base.dtype.element_ty), eviction_policy=STORE_POLICY)


@gluon.jit
def _highest_bit(bits: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("bfind.u32 $0, $1;", "=r,r", [bits], gl.int32, is_pure=True, pack=1)


@gluon.jit
def add_records(
    state: gl.tensor,
    updates: gl.shared_memory_descriptor,
    keys: gl.shared_memory_descriptor,
    live: gl.tensor,
    tile: gl.tensor,
) -> gl.tensor:
    """A tile plus its rows of D^T W, as `load_records` gave them. Tensor cores would round them."""
    LAYOUT: gl.constexpr = state.type.layout
    while live != 0:
        record = _highest_bit(live)
        live ^= 1 << record
        place = keys.shape[0] - 1 - record
        update = piece(updates, BV, place * (updates.shape[1] // BV) + tile).load(gl.SliceLayout(1, LAYOUT))
        state += update[:, None] * for_columns(piece(keys, D, place), LAYOUT)
    return state
