"""Small fp16 matrices that each warp multiplies by itself: tiles of 16 by 16, in blocks of 8 by 8.

A block is one register in each lane, so taking tiles apart and putting them together costs nothing.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from plait.core.hopper.primitives import left_operand, relabel, right_operand, to_half


@gluon.constexpr_function
def fragments(warps: int) -> gl.NVMMADistributedLayout:
    """The layout of a tile, which every warp has, or of one tile for each."""
    return gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])


@gluon.constexpr_function
def _block_layout(warps: int) -> gl.DistributedLinearLayout:
    lanes, copies = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], [[0, 0]] * (warps.bit_length() - 1)
    return gl.DistributedLinearLayout([[0, 1]], lanes, copies, [], [8, 8])


@gluon.jit
def times(left: gl.tensor, right: gl.tensor, total: gl.tensor | None) -> gl.tensor:
    """total + left @ right, in fp32. The registers of `right` are those of its transpose."""
    LAYOUT: gl.constexpr = fragments(gl.num_warps())
    if total is None:
        total = gl.zeros([left.shape[0], right.shape[1]], gl.float32, LAYOUT)
    return mma_v2(relabel(left, left_operand(LAYOUT)), relabel(right, right_operand(LAYOUT)), total)


@gluon.jit
def _top_and_bottom(x: gl.tensor) -> gl.tuple:
    LAYOUT: gl.constexpr = _block_layout(gl.num_warps())
    top, bottom = gl.split(x.reshape([2, 8, 8]).permute([1, 2, 0]))
    return relabel(top, LAYOUT), relabel(bottom, LAYOUT)


@gluon.jit
def load_blocks(tile: gl.shared_memory_descriptor) -> gl.tuple:
    """Row by row."""
    left, right = gl.split(tile.load(fragments(gl.num_warps())).reshape([16, 2, 8]).permute([0, 2, 1]))
    top_left, bottom_left = _top_and_bottom(left)
    top_right, bottom_right = _top_and_bottom(right)
    return top_left, top_right, bottom_left, bottom_right


@gluon.jit
def tile_of(top_left: gl.tensor, top_right: gl.tensor, bottom_left: gl.tensor, bottom_right: gl.tensor) -> gl.tensor:
    blocks = gl.join(gl.join(top_left, bottom_left), gl.join(top_right, bottom_right))
    return relabel(blocks.permute([2, 0, 3, 1]).reshape([16, 16]), fragments(gl.num_warps()))


@gluon.jit
def times_transposed(left: gl.tuple, right: gl.tuple) -> gl.tuple:
    """left @ right^T for two pairs of blocks, in one instruction."""
    nothing = gl.zeros_like(left[0])
    stacked = gl.join(right[0], right[1]).permute([2, 1, 0]).reshape([16, 8])
    return _top_and_bottom(to_half(times(tile_of(left[0], nothing, nothing, left[1]), stacked, None)))


@gluon.jit
def transposed(block: gl.tensor) -> gl.tensor:
    ASM: gl.constexpr = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
    return gl.inline_asm_elementwise(ASM, "=r,r", [block], gl.float16, is_pure=False, pack=2)
