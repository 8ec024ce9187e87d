"""Passes a tensor to a kernel as one argument, and reads and writes it by index with 64-bit offsets."""

from typing import NamedTuple, overload

import triton
import triton.language as tl
from torch import Tensor

from plait.core.portable.numerics import narrow, widen


class View(NamedTuple):
    base: tl.tensor  # a PyTorch tensor on the host
    strides: tuple[int, ...]
    # In a tuple of its own: Triton 3.6 forgets a bare constant's value once its View is a member of another tuple.
    disguised: tuple[tl.constexpr]


_NO, _YES = (tl.constexpr(False),), (tl.constexpr(True),)


@overload
def view(x: Tensor) -> View: ...
@overload
def view(x: Tensor | None) -> View | None: ...
def view(x: Tensor | None) -> View | None:
    """For bulk data. The kernel is specialised on strides of 1 and on multiples of 16, so it can vectorise."""
    return None if x is None else View(x, x.stride(), _NO)


def pool_view(x: Tensor) -> View:
    """For tiles of a pool, whose two inner strides never change. As constants, they cost no address arithmetic."""
    *outer, row, column = x.stride()
    return View(x, (*outer, tl.constexpr(row), tl.constexpr(column)), _NO)


@overload
def loose_view(x: Tensor) -> View: ...
@overload
def loose_view(x: Tensor | None) -> View | None: ...
def loose_view(x: Tensor | None) -> View | None:
    """For indices and per-head scalars, whose strides change with the batch.

    Triton specialises on every integer in a tuple, so a stride s travels as 2 s + 3: odd, and never 1.
    """
    return None if x is None else View(x, tuple([2 * stride + 3 for stride in x.stride()]), _YES)


@triton.jit
def _offset(x: View, axis: tl.constexpr, position: tl.tensor) -> tl.tensor:
    # One return: assigning a tuple turns its constants into values, and a loop cannot inline a branch that returns.
    if x.disguised[0]:
        offset = position * ((x.strides[axis] >> 1) - 1)
    else:
        offset = position * x.strides[axis]
    return offset


@triton.jit
def at(x: View, index: tl.tuple) -> tl.tensor:
    """Pointers to x[index]. The entries of `index` broadcast against each other."""
    pointer = x.base
    for tiles in tl.static_range(2):  # scalars first, as they cost one addition for the whole tile
        for axis in tl.static_range(len(index)):
            position = tl.cast(index[axis], tl.int64)
            if (len(position.shape) > 0) == tiles:
                pointer += _offset(x, axis, position)
    return pointer


@triton.jit
def fetch(x: View, index: tl.tuple, mask: tl.tensor | None) -> tl.tensor:
    """x[index] in its own dtype, and zero outside `mask`."""
    if mask is None:
        return tl.load(at(x, index))
    else:
        return tl.load(at(x, index), mask, other=0)


@triton.jit
def load(x: View, index: tl.tuple, mask: tl.tensor | None) -> tl.tensor:
    """x[index] in fp32, and zero outside `mask`."""
    return widen(fetch(x, index, mask))


@triton.jit
def store(x: View, index: tl.tuple, value: tl.tensor, mask: tl.tensor | None) -> None:
    tl.store(at(x, index), narrow(value, x.base.dtype.element_ty), mask)


@triton.jit
def within(positions: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """The mask of a tile that covers a whole axis. It compiles to nothing if the tile fits exactly."""
    if positions.numel == size:
        return tl.full(positions.shape, 1, tl.int1)
    else:
        return positions < size
