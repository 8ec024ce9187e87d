"""The gated norm."""

import torch
from torch.nn.functional import silu

from plait.delta.calls import NormCall


def launch(call: NormCall) -> None:
    x, z = call.x.float(), call.z.float()
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + call.eps)
    call.out.copy_(normed * call.weight.float() * (silu(z) if call.silu else z.sigmoid()))
