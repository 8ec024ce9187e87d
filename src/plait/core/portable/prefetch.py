"""Asks for memory to be brought into L2, from Hopper on. A hint changes no result, whoever writes there later."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from plait.core.portable.launch import INTERPRETED

_ALIGNMENT = 16


def dense_bytes(pool: Tensor) -> int:
    """The size of a matrix in the last two axes, or 0 unless each is one aligned run of memory."""
    *outer, row, column = pool.stride()
    size = pool.shape[-2] * pool.shape[-1]
    offsets = (pool.data_ptr(), *(stride * pool.element_size() for stride in (*outer, size)))
    dense = (row, column) == (pool.shape[-1], 1) and not any(offset % _ALIGNMENT for offset in offsets)
    return size * pool.element_size() if dense else 0


@triton.jit
def prefetch(start: tl.tensor, size: tl.tensor) -> None:
    """`size` bytes from the pointer `start`. Both are multiples of 16."""
    if not INTERPRETED:
        if cuda_capability_geq(9, 0):
            tl.inline_asm_elementwise(
                "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.ne.and.u32 p, $2, 0, p;"
                " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
                "=&r,l,r",
                [start, tl.cast(size, tl.int32)],
                tl.int32,
                is_pure=False,
                pack=1,
            )
