"""The convolution before the delta rule and the norm after it. Arguments are as for the native functions."""

from typing import Literal

import torch
from torch import Tensor

from plait.reference.pool import request_slot, request_tokens


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
    has_state: Tensor | None = None,
    activation: Literal["silu"] | None = "silu",
    pad_slot: int = -1,
) -> Tensor:
    """`plait.causal_conv` in float64."""
    shape, (channels, width) = x.shape, weight.shape
    x = x.double()[:, None] if x.dim() == 2 and cu_seqlens is None else x.double()
    out = torch.zeros_like(x)
    history = width - 1 if state is None else state.shape[2]
    for request, tokens in enumerate(request_tokens(x, cu_seqlens, batched=x.dim() == 3)):
        slot = request_slot(slots, request, pad_slot)
        if slot is None or not tokens:
            continue
        past = x.new_zeros(channels, history)
        if state is not None and (has_state is None or has_state[request]):
            past = state[slot].double()
        for token in tokens:
            window = torch.cat([past, x[token][:, None]], dim=1)
            y = (weight.double() * window[:, -width:]).sum(1) + (0 if bias is None else bias.double())
            out[token] = y if activation is None else y * torch.sigmoid(y)
            past = window[:, 1:]
        if state is not None:
            state[slot] = past
    return out.reshape(shape)


def gated_norm(
    x: Tensor, z: Tensor, weight: Tensor, *, eps: float = 1e-6, activation: Literal["silu", "sigmoid"] = "silu"
) -> Tensor:
    """`plait.gated_norm` in float64."""
    x, z = x.double(), z.double()
    gate = {"silu": z * torch.sigmoid(z), "sigmoid": torch.sigmoid(z)}[activation]
    return x / torch.sqrt((x * x).mean(-1, keepdim=True) + eps) * weight.double() * gate
