"""T = (I + L)^-1 and P T for one chunk.

Diagonal blocks of 8 are inverted by substitution in fp32. Tensor cores join them, in fp16 with fp32 sums. A power
series would be shorter, but fails on repeated keys.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from plait.core.hopper.primitives import (
    accumulator,
    axis_index,
    column_halves,
    column_index,
    fresh,
    left_operand,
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
from plait.delta.hopper.stages import BLOCK, BLOCKS, C

_HALF = gl.constexpr(C // 2)
_WARP = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
_LEFT = gl.constexpr(left_operand(_WARP.value))
_RIGHT = gl.constexpr(right_operand(_WARP.value))
# [block, column of the inverse, row, column of L]: a lane finds one column of one block's inverse.
_LANES = gl.constexpr(gl.BlockedLayout([1, 1, 8, 8], [4, 8, 1, 1], [4, 1, 1, 1], [3, 2, 1, 0]))


class Workspace(NamedTuple):
    products: gl.shared_memory_descriptor  # [2 C, C]
    blocks: gl.shared_memory_descriptor  # [2 C, 8]: the part of each row in its diagonal block
    inverses: gl.shared_memory_descriptor  # [C, C / 2]: those blocks' inverses, transposed, each twice


@gluon.jit
def allocate_workspace() -> Workspace:
    return Workspace(
        gl.allocate_shared_memory(gl.float16, [2 * C, C], swizzled(C)),
        gl.allocate_shared_memory(gl.float32, [2 * C, BLOCK], unswizzled(2)),
        gl.allocate_shared_memory(gl.float16, [C, _HALF], swizzled(_HALF)),
    )


@gluon.jit
def diagonal_blocks(products: gl.tensor) -> gl.tensor:
    """Of each of two square matrices, one above the other, the 8 entries of each row that lie around the diagonal."""
    left, right = column_halves(products, accumulator(_HALF))
    half = gl.where(row_index(2 * C, accumulator(_HALF)) & _HALF == 0, left, right)
    left, right = column_halves(half, accumulator(BLOCK))
    return gl.where(row_index(2 * C, accumulator(BLOCK)) & BLOCK == 0, left, right)


@gluon.jit
def _invert_blocks(space: Workspace) -> None:
    GIVEN: gl.constexpr = gl.SliceLayout(1, _LANES)
    FOUND: gl.constexpr = gl.SliceLayout(3, _LANES)
    blocks = reinterpret(space.blocks, gl.float32, [2, BLOCKS, BLOCK, BLOCK], unswizzled(3))
    negated = blocks.index(0).load(GIVEN)
    block, column, row = axis_index(BLOCKS, 0, FOUND), axis_index(BLOCK, 1, FOUND), axis_index(BLOCK, 2, FOUND)
    inverse = ((fresh(column) == row) & (block >= 0)).to(gl.float32)
    for step in gl.static_range(BLOCK - 1):
        factors = relabel(pick(negated, axis_index(BLOCK, 2, GIVEN) == step, 2), gl.SliceLayout(1, FOUND))
        known = pick(inverse, row == step, 2)[:, :, None]
        inverse = gl.where(row > step, inverse + factors[:, None, :] * known, inverse)
    halves = to_half(inverse)
    space.inverses.store(gl.join(halves, halves).permute([0, 1, 3, 2]).reshape([C, _HALF]))


@gluon.jit
def _times(left: gl.tensor, right: gl.tensor, total: gl.tensor | None) -> gl.tensor:
    """total + left @ right"""
    ROWS: gl.constexpr = left.shape[0]
    if total is None:
        total = gl.zeros([ROWS, _HALF], gl.float32, _WARP)
    return mma_v2(relabel(left, _LEFT), relabel(right, _RIGHT), total)


@gluon.jit
def _keep(x: gl.tensor, BELOW: gl.constexpr) -> gl.tensor:
    """Zeroes all blocks but those on the diagonal, or `BELOW` it. That costs nothing: they are whole registers."""
    kept = row_index(_HALF, _WARP) // BLOCK == column_index(_HALF, _WARP) // BLOCK + BELOW
    return gl.where(kept, x, gl.zeros_like(x))


@gluon.jit
def _invert_half(space: Workspace, FIRST: gl.constexpr) -> gl.tensor:
    """Every warp finds the inverse's transpose, whose registers are then already those of a right operand."""
    negated = _keep(space.products.slice(FIRST, _HALF, 0).slice(FIRST, _HALF, 1).load(_WARP), 1)
    blocks = space.inverses.slice(FIRST, _HALF)
    plain, transposed = _keep(blocks.permute([1, 0]).load(_WARP), 0), _keep(blocks.load(_WARP), 0)
    corner = to_half(_times(to_half(_times(transposed, negated.permute([1, 0]), None)), plain.permute([1, 0]), None))
    above = row_index(_HALF, _WARP) // BLOCK < column_index(_HALF, _WARP) // BLOCK
    return gl.where(above, corner, transposed).permute([1, 0])


@gluon.jit
def _identity_above_scores(products: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = accumulator(C)
    rows, columns = row_index(2 * C, LAYOUT), column_index(C, LAYOUT)
    i, j = offset_columns(rows - C, C, LAYOUT)
    # Spelt out by bits, so that the compiler sees how few different values a thread has.
    same_block = ((rows ^ columns) & BLOCK == 0) & (fresh(rows // _HALF) == columns // _HALF)
    return gl.where(j <= i, products, (same_block & ((rows ^ columns) % BLOCK == 0)).to(gl.float32))


@gluon.jit
def solve(products: gl.tensor, space: Workspace) -> gl.tensor:
    """T above P T, from -L above P. What they hold above their diagonals, and L on it, does not matter."""
    space.products.store(to_half(products))
    space.blocks.store(diagonal_blocks(products))
    left, right = column_halves(_identity_above_scores(products), _WARP)
    right = to_half(right)
    _invert_blocks(space)
    first, second = _invert_half(space, 0), _invert_half(space, _HALF)
    corner = space.products.slice(_HALF, _HALF, 0).slice(0, _HALF, 1).load(_RIGHT)
    right = _times(right, second, None)
    left = _times(to_half(_times(to_half(right), corner, left)), first, None)
    return side_by_side(left, right, accumulator(C))
