"""Several dot products of whole rows, for the shuffles and the barrier of one."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import column_index, pick, relabel
from plait.core.portable.launch import static_padded


@gluon.constexpr_function
def _by_lane(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1], [1, 32], [warps, 1], [1, 0])


@gluon.constexpr_function
def _shuffle(distance: int) -> str:
    return f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;"


@gluon.jit
def thread_dot(row: gl.tuple, other: gl.tuple) -> gl.tensor:
    """Each thread's part of a dot product, as [warps, 32]."""
    WARPS: gl.constexpr = gl.num_warps()
    for tile in gl.static_range(len(row)):
        products = (row[tile] * other[tile]).reshape([WARPS, 32, row[tile].numel // (32 * WARPS)])
        part = relabel(gl.sum(products, 2), _by_lane(WARPS))
        if tile == 0:
            total = part
        else:
            total += part
    return total


@gluon.jit
def _fold(parts: gl.tuple, DISTANCE: gl.constexpr) -> gl.tensor:
    """Lanes trade halves of their parts until each has one: the first lanes of a warp then hold the first sum."""
    if len(parts) == 1:
        return parts[0]
    else:
        HALF: gl.constexpr = len(parts) // 2
        upper = column_index(32, _by_lane(gl.num_warps())) & DISTANCE != 0
        folded: gl.tuple = ()
        for index in gl.static_range(HALF):
            low, high = parts[index], parts[index + HALF]
            sent = gl.where(upper, low, high)
            received = gl.inline_asm_elementwise(_shuffle(DISTANCE), "=r,r", [sent], gl.float32, is_pure=False, pack=1)
            folded += (gl.where(upper, high, low) + received,)
        return _fold(folded, DISTANCE // 2)


@gluon.jit
def block_sums(parts: gl.tuple) -> gl.tuple:
    """The total of each `thread_dot`, in every thread."""
    WARPS: gl.constexpr = gl.num_warps()
    SUMS: gl.constexpr = static_padded(len(parts))
    EVERYWHERE: gl.constexpr = gl.BlockedLayout([WARPS, SUMS], [32, 1], [WARPS, 1], [1, 0])
    padded = parts
    for _ in gl.static_range(SUMS - len(parts)):
        padded += (parts[-1],)
    by_warp = gl.convert_layout(gl.sum(_fold(padded, 16).reshape([WARPS, SUMS, 32 // SUMS]), 2), EVERYWHERE)
    totals: gl.tuple = ()
    for index in gl.static_range(len(parts)):
        totals += (gl.sum(pick(by_warp, column_index(SUMS, EVERYWHERE) == index, 1), 0),)
    return totals
