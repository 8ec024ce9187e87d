"""T and P T for one chunk. With G the running sum of g in the chunk, and unit-length keys:

    A_ij = sum_c k_ic k_jc exp(G_ic - G_jc), j < i        P_ij: the same with q_i, j <= i
    T = (I + L)^-1 diag(beta), where L = diag(beta) A

Keys stack above queries, so that one product of 64 rows gives both A and P.

Diagonal blocks of 8 are inverted by substitution in fp32. Tensor cores join them, in fp16 with fp32 sums. A power
series would be shorter, but fails on repeated keys.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.fragments import fragments, load_blocks, tile_of, times, times_transposed, transposed
from plait.core.hopper.primitives import (
    accumulator,
    axis_index,
    column_halves,
    column_index,
    fresh,
    offset_columns,
    pick,
    reinterpret,
    relabel,
    right_operand,
    row_index,
    side_by_side,
    swizzled,
    to_half,
    unswizzled,
)
from plait.delta.hopper.stages import BLOCK, BLOCKS, C, Stage

HALF = gl.constexpr(C // 2)


class Workspace(NamedTuple):
    products: gl.shared_memory_descriptor  # [2 C, C]
    blocks: gl.shared_memory_descriptor  # [2 C, 8]: the part of each row in its diagonal block
    inverses: gl.shared_memory_descriptor  # [C / 2, C / 2]: those blocks' inverses, transposed, row by row


class Triangle(NamedTuple):
    """The blocks of a half's inverse."""

    diagonal: gl.tuple
    transposed: gl.tuple  # the same two
    corner: gl.tensor  # transposed too


@gluon.jit
def allocate_workspace() -> Workspace:
    return Workspace(
        gl.allocate_shared_memory(gl.float16, [2 * C, C], swizzled(C)),
        gl.allocate_shared_memory(gl.float32, [2 * C, BLOCK], unswizzled(2)),
        gl.allocate_shared_memory(gl.float16, [HALF, HALF], swizzled(HALF)),
    )


@gluon.jit
def workspace_in(stage: Stage) -> Workspace:
    """GDN's chunks are solved where their results will go."""
    return Workspace(
        reinterpret(stage.solved, gl.float16, [2 * C, C], swizzled(C)),
        reinterpret(stage.solved_rest, gl.float32, [2 * C, BLOCK], unswizzled(2)),
        reinterpret(stage.solved_rest, gl.float16, [4, HALF, HALF], swizzled(HALF)).index(3),  # P's blocks are unused
    )


@gluon.jit
def diagonal_blocks(products: gl.tensor) -> gl.tensor:
    """Of each of two square matrices, one above the other, the 8 entries of each row that lie around the diagonal."""
    left, right = column_halves(products, accumulator(HALF))
    half = gl.where(row_index(2 * C, accumulator(HALF)) & HALF == 0, left, right)
    left, right = column_halves(half, accumulator(BLOCK))
    return gl.where(row_index(2 * C, accumulator(BLOCK)) & BLOCK == 0, left, right)


@gluon.jit
def _invert_blocks(space: Workspace) -> None:
    # [block, column of the inverse, row, column of L]: a lane finds one column of one block's inverse.
    LANES: gl.constexpr = gl.BlockedLayout([1, 1, 8, 8], [4, 8, 1, 1], [gl.num_warps(), 1, 1, 1], [3, 2, 1, 0])
    GIVEN: gl.constexpr = gl.SliceLayout(1, LANES)
    FOUND: gl.constexpr = gl.SliceLayout(3, LANES)
    blocks = reinterpret(space.blocks, gl.float32, [2, BLOCKS, BLOCK, BLOCK], unswizzled(3))
    negated = blocks.index(0).load(GIVEN)
    block, column, row = axis_index(BLOCKS, 0, FOUND), axis_index(BLOCK, 1, FOUND), axis_index(BLOCK, 2, FOUND)
    if gl.num_warps() > 1:  # a solver has the registers to keep the identity
        column = fresh(column)
    inverse = ((column == row) & (block >= 0)).to(gl.float32)
    for step in gl.static_range(BLOCK - 1):
        factors = relabel(pick(negated, axis_index(BLOCK, 2, GIVEN) == step, 2), gl.SliceLayout(1, FOUND))
        known = pick(inverse, row == step, 2)[:, :, None]
        inverse = gl.where(row > step, inverse + factors[:, None, :] * known, inverse)
    space.inverses.store(to_half(inverse).reshape([2, 2, BLOCK, BLOCK]).permute([0, 2, 1, 3]).reshape([HALF, HALF]))


@gluon.jit
def quarter(tile: gl.shared_memory_descriptor, ROW: gl.constexpr, COLUMN: gl.constexpr) -> gl.shared_memory_descriptor:
    return tile.slice(ROW, HALF, 0).slice(COLUMN, HALF, 1)


@gluon.jit
def note_products(products: gl.tensor, space: Workspace) -> None:
    """Stores -L above P."""
    space.products.store(to_half(products))
    space.blocks.store(diagonal_blocks(products))


@gluon.jit
def invert_halves(space: Workspace) -> gl.tuple:
    """The inverses of both diagonal halves of I + L. Every warp finds them."""
    below = load_blocks(quarter(space.products, 0, 0))[2], load_blocks(quarter(space.products, HALF, HALF))[2]
    _invert_blocks(space)
    flipped = load_blocks(space.inverses)
    first, third, second, fourth = load_blocks(space.inverses.permute([1, 0]))
    corners = times_transposed(times_transposed((flipped[0], flipped[2]), below), (second, fourth))
    return (
        Triangle((first, second), (flipped[0], flipped[1]), corners[0]),
        Triangle((third, fourth), (flipped[2], flipped[3]), corners[1]),
    )


@gluon.jit
def as_left(x: Triangle) -> gl.tensor:
    return tile_of(x.diagonal[0], gl.zeros_like(x.corner), transposed(x.corner), x.diagonal[1])


@gluon.jit
def as_right(x: Triangle) -> gl.tensor:
    return tile_of(x.transposed[0], x.corner, gl.zeros_like(x.corner), x.transposed[1]).permute([1, 0])


@gluon.jit
def _identity_above_scores(products: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = accumulator(C)
    rows, columns = row_index(2 * C, LAYOUT), column_index(C, LAYOUT)
    i, j = offset_columns(rows - C, C, LAYOUT)
    # Spelt out by bits, so that the compiler sees how few different values a thread has.
    same_block = ((rows ^ columns) & BLOCK == 0) & (fresh(rows // HALF) == columns // HALF)
    return gl.where(j <= i, products, (same_block & ((rows ^ columns) % BLOCK == 0)).to(gl.float32))


@gluon.jit
def solve(products: gl.tensor, space: Workspace) -> gl.tensor:
    """A warpgroup's T above P T, but for diag(beta), from -L above P.

    What they hold above their diagonals, and L on it, does not matter.
    """
    WARP: gl.constexpr = fragments(gl.num_warps())
    note_products(products, space)
    left, right = column_halves(_identity_above_scores(products), WARP)
    right = to_half(right)
    first, second = invert_halves(space)
    corner = quarter(space.products, HALF, 0).load(right_operand(WARP))
    right = times(right, as_right(second), None)
    left = times(to_half(times(to_half(right), corner, left)), as_right(first), None)
    return side_by_side(left, right, accumulator(C))
