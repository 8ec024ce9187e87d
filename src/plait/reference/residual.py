"""Attention residuals in float64. Arguments are as in `plait`, unchecked."""

import torch
from torch import Tensor


def _rms(x: Tensor, eps: float) -> Tensor:
    return torch.sqrt((x * x).mean(-1, keepdim=True) + eps)


def attn_residual(
    prefix: Tensor,
    bank: Tensor,
    score_weight: Tensor,
    norm_weight: Tensor | None = None,
    *,
    nvb: int,
    eps: float = 1e-6,
    norm_eps: float | None = None,
    addend: Tensor | None = None,
    prefix_out: Tensor | None = None,
    write_prefix: bool = False,
) -> Tensor:
    """`plait.attn_residual`. It writes `prefix_out` and the bank as that does."""
    if addend is not None:
        prefix = (prefix.double() + addend.double()).to(prefix.dtype)
    x = torch.stack([*bank[:, :nvb].double().unbind(1), prefix.double()])
    scores = x @ score_weight.double()[:, None] / _rms(x, eps)
    m = (torch.softmax(scores, dim=0) * x).sum(0)
    if prefix_out is not None:
        prefix_out.copy_(prefix)
    if write_prefix:
        bank[:, nvb] = prefix
    if norm_weight is None:
        return m
    return m / _rms(m, eps if norm_eps is None else norm_eps) * norm_weight.double()
