"""A row in a block's registers: a tuple of tiles, so that a hidden size such as 7168 needs no padding."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import widen
from plait.core.portable.views import View, at

MOST_COLUMNS = gl.constexpr(8192)  # more would not fit the registers
_LINE_BITS = gl.constexpr(1024)
RUN = gl.constexpr(8)  # a thread's elements in a tile: 16 bytes


@gluon.constexpr_function
def count_tiles(hidden: int, warps: int) -> int:
    return -(-hidden // (32 * warps * RUN.value))


@gluon.constexpr_function
def tile_start(tile: int, warps: int) -> int:
    return tile * 32 * warps * RUN.value


@gluon.constexpr_function
def tile_run(tile: int, hidden: int, warps: int) -> int:
    """The last tile is the shortest that holds the rest of the row."""
    rest = hidden - tile * 32 * warps * RUN.value
    return next((run for run in (2, 4) if 32 * warps * run >= rest), RUN.value)


@gluon.jit
def columns_of(TILE: gl.constexpr, HIDDEN: gl.constexpr) -> gl.tensor:
    WARPS: gl.constexpr = gl.num_warps()
    EACH: gl.constexpr = tile_run(TILE, HIDDEN, WARPS)
    return tile_start(TILE, WARPS) + gl.arange(0, 32 * WARPS * EACH, gl.BlockedLayout([EACH], [32], [WARPS], [0]))


@gluon.jit
def inside(columns: gl.tensor, TILE: gl.constexpr, HIDDEN: gl.constexpr) -> gl.tensor:
    """It compiles to nothing for a tile that is full."""
    if tile_start(TILE, gl.num_warps()) + columns.numel <= HIDDEN:
        return gl.full(columns.shape, 1, gl.int1, columns.type.layout)
    else:
        return columns < HIDDEN


@gluon.jit
def load_weight(weight: View | None, HIDDEN: gl.constexpr) -> gl.tuple:
    """No tiles, if there is no such weight."""
    row: gl.tuple = ()
    if weight is not None:
        for tile in gl.static_range(count_tiles(HIDDEN, gl.num_warps())):
            columns = columns_of(tile, HIDDEN)
            row += (gl.load(at(weight, (columns,)), inside(columns, tile, HIDDEN), other=0),)
    return row


@gluon.jit
def prefetch_row(start: gl.tensor, stride: gl.tensor, HIDDEN: gl.constexpr) -> None:
    """Into L2, line by line. A bulk prefetch needs alignment, and costs the kernel its uniform registers."""
    STEP: gl.constexpr = _LINE_BITS // start.dtype.element_ty.primitive_bitwidth
    columns = gl.arange(0, MOST_COLUMNS // STEP, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])) * STEP
    cells = (start + gl.minimum(columns, HIDDEN - 1).to(gl.int64) * stride).to(gl.int64)
    gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [cells], gl.int32, is_pure=False, pack=1)


@gluon.jit
def prefetch_weight(weight: View | None, HIDDEN: gl.constexpr) -> None:
    if weight is not None:
        prefetch_row(weight.base, weight.strides[0], HIDDEN)


@gluon.jit
def store_row(x: View, index: gl.tuple, row: gl.tuple, HIDDEN: gl.constexpr) -> None:
    for tile in gl.static_range(len(row)):
        columns = columns_of(tile, HIDDEN)
        gl.store(at(x, index + (columns,)), row[tile], inside(columns, tile, HIDDEN))


@gluon.jit
def widened(row: gl.tuple) -> gl.tuple:
    return [widen(tile) for tile in row]


@gluon.jit
def narrowed(row: gl.tuple, DTYPE: gl.constexpr) -> gl.tuple:
    return [tile.to(DTYPE) for tile in row]


@gluon.jit
def scaled(row: gl.tuple, factor: gl.tensor) -> gl.tuple:
    return [tile * factor for tile in row]


@gluon.jit
def added(row: gl.tuple, other: gl.tuple) -> gl.tuple:
    result: gl.tuple = ()
    for tile in gl.static_range(len(row)):
        result += (row[tile] + other[tile],)
    return result


@gluon.jit
def multiplied(row: gl.tuple, other: gl.tuple) -> gl.tuple:
    result: gl.tuple = ()
    for tile in gl.static_range(len(row)):
        result += (row[tile] * other[tile],)
    return result
