"""The gated norm."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from plait.delta.calls import NormCall


def _gate(z: Tensor, with_silu: bool) -> Tensor:
    return silu(z.float()) if with_silu else z.float().sigmoid()


def _scaled(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.float()


def normed(x: Tensor, z: Tensor, weight: Tensor, eps: float, with_silu: bool) -> Tensor:
    return _scaled(x.float(), weight, eps) * _gate(z, with_silu)


def launch(call: NormCall) -> None:
    x = call.x.float()
    if call.z is not None and call.gate_first:
        x = x * _gate(call.z, call.silu)
    if call.centered:
        x = x - x.mean(-1, keepdim=True)
    x = _scaled(x, call.weight, call.eps)
    if call.bias is not None:
        x += call.bias.float()
    if call.z is not None and not call.gate_first:
        x *= _gate(call.z, call.silu)
    call.out.copy_(x)
