"""SGLang passes index buffers that are sized for its largest batch, and its kernels read only what a call needs."""

from typing import overload

from torch import Tensor


@overload
def leading(table: Tensor, *sizes: int) -> Tensor: ...
@overload
def leading(table: Tensor | None, *sizes: int) -> Tensor | None: ...
def leading(table: Tensor | None, *sizes: int) -> Tensor | None:
    """At most `sizes` entries along the first axes. Anything that is no such table is left for the op to refuse."""
    if isinstance(table, Tensor):
        for axis, size in enumerate(sizes[: table.dim()]):
            if table.shape[axis] > size:
                table = table.narrow(axis, 0, size)
    return table
