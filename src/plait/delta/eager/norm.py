"""The gated norm."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from plait.delta.calls import NormCall


def normed(x: Tensor, z: Tensor, weight: Tensor, eps: float, with_silu: bool) -> Tensor:
    x, z = x.float(), z.float()
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return x * weight.float() * (silu(z) if with_silu else z.sigmoid())


def launch(call: NormCall) -> None:
    call.out.copy_(normed(call.x, call.z, call.weight, call.eps, call.silu))
