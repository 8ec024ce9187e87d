"""The `torch` backend of the residual op. Arithmetic is fp32."""

import torch
from torch import Tensor

from plait.residual.calls import ResidualCall

BLOCK_ELEMENTS = 2**22  # bounds the fp32 copy of the rows, however many tokens there are


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _mix_block(call: ResidualCall, tokens: slice) -> None:
    # The prefix is a copy, since `out` or `prefix_out` may be the caller's.
    prefix = call.prefix[tokens].clone() if call.addend is None else call.prefix[tokens] + call.addend[tokens]
    rows = torch.cat([call.bank[tokens, : call.nvb], prefix[:, None]], dim=1).float()
    scores = (rows * call.score_weight.float()).sum(-1, keepdim=True) * _inverse_rms(rows, call.eps)
    mixed = (scores.softmax(1) * rows).sum(1)
    if call.norm_weight is not None:
        mixed = mixed * _inverse_rms(mixed, call.norm_eps) * call.norm_weight.float()
    call.out[tokens] = mixed
    if call.prefix_out is not None:
        call.prefix_out[tokens] = prefix
    if call.write_prefix:
        call.bank[tokens, call.nvb] = prefix


def mix(call: ResidualCall) -> None:
    tokens, hidden = call.prefix.shape
    step = max(1, BLOCK_ELEMENTS // ((call.nvb + 1) * hidden))
    for first in range(0, tokens, step):
        _mix_block(call, slice(first, first + step))
