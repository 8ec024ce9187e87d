"""The `torch` backend of the residual ops. Arithmetic is fp32."""

from collections.abc import Iterator

import torch
from torch import Tensor

from plait.residual.calls import PremixCall, ResidualCall, ScoreCall

BLOCK_ELEMENTS = 2**22  # bounds the fp32 copy of the rows, however many tokens there are


def _blocks(tokens: int, elements_each: int) -> Iterator[slice]:
    step = max(1, BLOCK_ELEMENTS // elements_each)
    return (slice(first, first + step) for first in range(0, tokens, step))


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _whole_prefix(call: ResidualCall, tokens: slice) -> Tensor:
    """A copy, since `out` or `prefix_out` may be the caller's."""
    prefix = call.prefix[tokens].clone()
    if call.summands:
        prefix = (sum(x[tokens].float() for x in call.summands) + prefix.float()).to(prefix.dtype)
    return prefix if call.addend is None else prefix + call.addend[tokens]


def _mix_block(call: ResidualCall, tokens: slice) -> None:
    prefix, (frozen, count) = _whole_prefix(call, tokens), call.frozen()
    rows = torch.cat([*(x[tokens, :count] for x in frozen), prefix[:, None]], dim=1).float()
    weight = call.score_weight.float() * (1 if call.score_factor is None else call.score_factor.float())
    scores = (rows * weight).sum(-1, keepdim=True) * _inverse_rms(rows, call.eps) * call.scale
    if call.premixed_score is not None:
        scores[:, 0, 0] = call.premixed_score[tokens]
    mixed = (scores.softmax(1) * rows).sum(1)
    if call.norm_weight is not None:
        mixed = mixed * _inverse_rms(mixed, call.norm_eps) * call.norm_weight.float()
    for out in (call.out, *call.copies):
        out[tokens] = mixed
    if call.scores is not None:
        call.scores[:, tokens] = scores[:, :, 0].T
    if call.prefix_out is not None:
        call.prefix_out[tokens] = prefix
    if call.write_prefix:
        call.bank[tokens, call.nvb] = prefix


def mix(call: ResidualCall) -> None:
    tokens, hidden = call.prefix.shape
    for block in _blocks(tokens, (call.frozen()[1] + 1) * hidden):
        _mix_block(call, block)


def score(call: ScoreCall) -> None:
    tokens, count, hidden = call.rows.shape
    # On a GPU a product in fp32 would follow the caller's TF32 setting.
    weights = call.score_weights.T.to(torch.float64 if call.rows.is_cuda else torch.float32)
    for block in _blocks(tokens, count * hidden):
        rows = call.rows[block].to(weights.dtype)
        call.scores[block] = rows @ weights * _inverse_rms(rows, call.eps)


def premix(call: PremixCall) -> None:
    tokens, count, hidden = call.rows.shape
    call.premixed_scores.copy_(call.scores.logsumexp(1).T)
    for block in _blocks(tokens, count * hidden):
        rows, shares = call.rows[block].float(), call.scores[block].softmax(1)
        for read, premixed in enumerate(call.premixed):
            premixed[block] = (shares[:, :, read, None] * rows).sum(1)
