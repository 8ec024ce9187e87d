"""One token of a layer, from its convolution to its norm, as decode and verify both run it."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from plait.delta.calls import DecodeCall, VerifyCall
from plait.delta.eager.norm import normed
from plait.delta.eager.records import Records
from plait.delta.eager.tokens import final_tokens


def conv_inputs(call: DecodeCall | VerifyCall, index: tuple[Tensor, ...]) -> Tensor:
    """[requests, channels]"""
    return torch.cat([x[index].flatten(1) for x in (call.q, call.k, call.v)], dim=1)


def shifted(windows: Tensor, x: Tensor, taken: Tensor) -> Tensor:
    """Convolution states [requests, channels, history] after the `taken` ones of x [requests, tokens, channels]."""
    history = windows.shape[2]
    kept = torch.cat([taken.new_ones(len(taken), history), taken], dim=1)
    newest = kept.int().argsort(dim=1, stable=True)[:, taken.shape[1] :]
    return torch.cat([windows.float(), x.mT.float()], dim=2).take_along_dim(newest[:, None], dim=2)


def _convolved(call: DecodeCall | VerifyCall, windows: Tensor, x: Tensor) -> Tensor:
    parts = (call.conv_weight_q, call.conv_weight_k, call.conv_weight_v)
    weight = torch.cat([part.float() for part in parts if part is not None])
    y = (torch.cat([windows.float(), x.float()[..., None]], dim=2)[..., -weight.shape[1] :] * weight).sum(2)
    if call.conv_bias is not None:
        y += call.conv_bias.float()
    return silu(y) if call.conv_silu else y


def run_token(
    call: DecodeCall | VerifyCall, index: tuple[Tensor, ...], states: Tensor, windows: Tensor | None
) -> Records:
    """Writes the outputs of the tokens at `index`, one for each of `states` and `windows`. Returns their records."""
    inputs = [x[index] for x in (call.q, call.k, call.v)]
    if windows is not None:
        parts = _convolved(call, windows, conv_inputs(call, index)).split([x.shape[1:].numel() for x in inputs], dim=1)
        inputs = [part.reshape(x.shape) for part, x in zip(parts, inputs, strict=True)]
    q, k, v, g, beta = final_tokens(call, *inputs, call.g[index], call.beta[index])
    q_read, k_read = ((torch.stack([q, k], dim=2) * g.exp()[:, :, None]) @ states.mT).unbind(2)
    d = beta * (v - k_read)
    out = q_read + d * (q * k).sum(-1, keepdim=True)
    if call.norm_z is not None and call.norm_weight is not None:
        out = normed(out, call.norm_z[index], call.norm_weight, call.norm_eps, call.norm_silu)
    call.out[index] = out.to(call.out.dtype)
    return Records(*(x[:, :, None] for x in (d, k[:, :: k.shape[1] // call.k.shape[-2]], g)))
