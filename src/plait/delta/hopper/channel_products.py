"""The preparer's products of KDA's decayed rows, and what is left to do to those rows before the scan reads them.

In a steep chunk, each block of tokens has been given a reference R of its own: G at its start, rounded up. So

    readers_i = x_i 2^(G_i - R + READER_SHIFT)        writers_j = k_j 2^(R - G_j - READER_SHIFT)

and only their products within a block are right. Moving the readers to an earlier block's reference gives their
products with that block. The factor is a power of two, which rounds nothing, and what underflows was negligible. The
first block's reference is the chunk's start, which is what the scan needs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from plait.core.hopper.primitives import (
    accumulator,
    column_index,
    fresh,
    left_operand,
    reinterpret,
    relabel,
    row_index,
    scale_parts,
    side_by_side,
    swizzled,
)
from plait.delta.hopper.factor_tables import look_up
from plait.delta.hopper.solve import Workspace, diagonal_blocks
from plait.delta.hopper.stages import BLOCK, BLOCKS, ONE, ROOM, STRIP, STRIPS, C, D, Stage, stage_of

_PAIRS = gl.constexpr(accumulator(2 * BLOCK.value))
_LEFT = gl.constexpr(left_operand(_PAIRS.value))


@gluon.jit
def _add_parts(products: gl.tensor) -> gl.tensor:
    """Products with the writers, whose two parts take turns block by block, as products with whole keys."""
    COLUMNS: gl.constexpr = products.shape[1] // 2
    total = gl.sum(products.reshape([2 * C, COLUMNS // BLOCK, 2, BLOCK]), 2)
    return relabel(total.reshape([2 * C, COLUMNS]), accumulator(COLUMNS))


@gluon.jit
def _moved(rows: gl.tensor, moves: gl.shared_memory_descriptor, entry: gl.tensor) -> gl.tensor:
    blocks = rows.reshape([2, BLOCKS, BLOCK, STRIP])
    factors = look_up(moves, entry, BLOCKS, gl.SliceLayout(0, blocks.type.layout))
    return relabel((blocks * factors[None, :, :, :]).reshape(rows.shape), _LEFT)


@gluon.jit
def _times_block(
    rows: gl.tensor, writers: gl.shared_memory_descriptor, BLOCK_INDEX: gl.constexpr, total: gl.tensor
) -> gl.tensor:
    return warpgroup_mma(rows, writers.slice(BLOCK_INDEX * 2 * BLOCK, 2 * BLOCK).permute([1, 0]), total, is_async=True)


@gluon.jit
def _taken_to_end(stage: Stage, PASS: gl.constexpr) -> gl.tensor:
    """The writers [strip, part, token, channel] of as many strips as the partition has warpgroups."""
    COUNT: gl.constexpr = gl.num_warps()
    PASSES: gl.constexpr = STRIPS * BLOCKS // COUNT
    rows = reinterpret(stage.writers, gl.bfloat16, [PASSES, 16 * COUNT, STRIP], swizzled(STRIP)).index(PASS)
    rows = rows.load(left_operand(accumulator(16, COUNT)))
    most, rest = gl.split(rows.reshape([COUNT, 2, BLOCK, STRIP]).permute([0, 2, 3, 1]))
    LAYOUT: gl.constexpr = most.type.layout
    factor, factor_rest = (
        look_up(stage.to_end, PASS, COUNT, LAYOUT),
        look_up(stage.to_end, PASSES + PASS, COUNT, LAYOUT),
    )
    most, rest = scale_parts(most, rest, factor, factor_rest)
    return gl.join(most, rest).reshape([COUNT // BLOCKS, C, STRIP, 2]).permute([0, 3, 1, 2])


@gluon.jit
def take_writers_to_end(stage: Stage) -> None:
    """Decays them from their reference to the chunk's end, for one warpgroup or two."""
    writers = _taken_to_end(stage, 0)
    if gl.num_warps() == BLOCKS:
        writers = gl.join(writers, _taken_to_end(stage, 1)).permute([4, 0, 1, 2, 3])
    stage.writers.store(writers.reshape([STRIPS, 2 * C, STRIP]).permute([1, 0, 2]).reshape([2 * C, D]))


@gluon.jit
def _strip_of(tile: gl.shared_memory_descriptor, strip: gl.tensor) -> gl.shared_memory_descriptor:
    return reinterpret(tile, gl.bfloat16, [STRIPS, 2 * C, STRIP], swizzled(STRIP)).index(strip)


@gluon.jit
def _mend(stage: Stage, products: gl.tensor, space: Workspace) -> gl.tensor:
    """Leaves the stage's readers as the scan needs them. Returns `products`, right below the diagonals."""
    moves = stage.solved
    space.blocks.store(diagonal_blocks(products))

    first = gl.zeros([2 * C, 2 * BLOCK], gl.float32, _PAIRS)
    second, third = first, first
    for strip in gl.static_range(STRIPS):
        readers, writers = _strip_of(stage.readers, strip), _strip_of(stage.writers, strip)
        shrink = gl.full([1, 1], 2.0**-ROOM, gl.float32, _LEFT).to(gl.bfloat16)  # a bf16 constant would become 0
        rows = readers.load(_LEFT) * shrink
        from_start = _moved(rows, moves, 3 * STRIPS + strip)
        first = _times_block(from_start, writers, 0, first)
        second = _times_block(_moved(rows, moves, strip), writers, 1, second)
        rows = gl.where(row_index(2 * C, _LEFT) & BLOCK == 0, rows, _moved(rows, moves, STRIPS + strip))
        third = _times_block(rows, writers, 2, third)
        readers.store(from_start)
        first, second, third = warpgroup_mma_wait(0, deps=[first, second, third])

    left, right = side_by_side(first, second, accumulator(C)), side_by_side(third, third, accumulator(C))
    near = space.blocks.load(accumulator(BLOCK))
    near = side_by_side(near, near, _PAIRS)
    i, j = row_index(2 * C, accumulator(C)), column_index(C, accumulator(C))
    same_block = ((i ^ j) & BLOCK == 0) & (fresh(i & 2 * BLOCK) == j & 2 * BLOCK)
    far = _add_parts(side_by_side(left, right, accumulator(2 * C)))
    return gl.where(same_block, side_by_side(near, near, accumulator(C)), far)


@gluon.jit
def decayed_products(ring: Stage, index: gl.tensor, space: Workspace, MILD: gl.constexpr) -> gl.tensor:
    """A above P, with anything at all above their diagonals. If `MILD`, this also takes the writers to the end."""
    stage, nothing = stage_of(ring, index), gl.zeros([2 * C, 2 * C], gl.float32, accumulator(2 * C))
    steep = 0 if MILD else gl.max(stage.steep.load(ONE), 0)
    products = _add_parts(warpgroup_mma(stage.readers, stage.writers.permute([1, 0]), nothing, use_acc=False))
    if not MILD and steep > 0:
        # Where two arms of a branch derive wgmma descriptors from one address, ptxas may compute them in only one.
        products = _mend(stage_of(ring, fresh(index)), products, space)
    if MILD:
        take_writers_to_end(stage)
    return products
