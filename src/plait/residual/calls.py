"""The checked arguments of the residual op, as every backend gets them. Tensors have any strides."""

from typing import NamedTuple

from torch import Tensor


class ResidualCall(NamedTuple):
    prefix: Tensor  # [tokens, hidden]
    bank: Tensor  # [tokens, rows, hidden]
    score_weight: Tensor
    norm_weight: Tensor | None
    addend: Tensor | None
    out: Tensor
    prefix_out: Tensor | None
    nvb: int
    write_prefix: bool
    eps: float
    norm_eps: float

    @property
    def unwritten(self) -> tuple[str, ...]:
        """The fields that the op declares as mutated, but this call only reads."""
        return () if self.write_prefix else ("bank",)
