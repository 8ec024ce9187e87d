"""Tensor descriptors over one request's rows.

From Hopper on the copy engine moves their tiles, which frees the registers that pointers would take; elsewhere Triton
turns them into plain loads. Either way, rows beyond the request read as zero and are never written.
"""

import triton
import triton.language as tl
from torch import Tensor

from plait.core.portable.launch import ceil_div
from plait.core.portable.views import View, at

_ALIGNMENT = 16  # Triton knows that a stride is aligned only if it is a multiple of this many elements


def describable(x: Tensor) -> bool:
    """Whether a descriptor can cover part of x, which has four axes."""
    *outer, inner = x.stride()
    return inner == 1 and 0 not in outer and not any(size % _ALIGNMENT for size in (x.data_ptr(), *outer))


def empty_describable(x: Tensor) -> Tensor:
    dim = x.shape[3]
    return x.new_empty(*x.shape[:3], ceil_div(dim, _ALIGNMENT) * _ALIGNMENT)[..., :dim]


def as_describable(x: Tensor) -> Tensor:
    """x, or a copy of it. For activations only: a pool or cache is never copied."""
    return x if describable(x) else empty_describable(x).copy_(x)


@triton.jit
def rows_of(
    x: View, first: tl.tuple, count: tl.tensor, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor_descriptor:
    """Tiles [ROWS, COLUMNS] of `count` tokens of one head, from `first` = (batch, token, head) on."""
    return tl.make_tensor_descriptor(at(x, first), [tl.maximum(count, 1), DIM], [x.strides[1], 1], [ROWS, COLUMNS])
