"""Turns a call's inputs into the operands of the recurrence."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from plait.delta.calls import DecodeCall, PrefillCall, VerifyCall


class Tokens(NamedTuple):
    """Final values in fp32, each [..., value_heads, channels]. beta has one channel, and so has GDN's g."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor


def _log_decay(call: PrefillCall | DecodeCall | VerifyCall, g: Tensor) -> Tensor:
    if not call.raw_gate:
        return g
    if call.dt_bias is not None:
        g = g + call.dt_bias.float().reshape(g.shape[-2:])
    rate = 1.0 if call.A_log is None else call.A_log.float().exp()[:, None]
    if call.lower_bound is None:
        return -rate * softplus(g)
    return call.lower_bound * torch.sigmoid(rate * g)


def load_tokens(call: PrefillCall, index: tuple[Tensor, ...]) -> Tokens:
    """Copies of the tokens at `index`, which covers the axes before the heads."""
    return final_tokens(call, *(x[index] for x in (call.q, call.k, call.v, call.g, call.beta)))


def final_tokens(call: PrefillCall | DecodeCall | VerifyCall, *inputs: Tensor) -> Tokens:
    """`inputs` are some tokens' q, k, v, g and beta, after any convolution."""
    q, k, v, g, beta = (x.float() for x in inputs)
    if call.normalize_qk:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[-2] // x.shape[-2], dim=-2) for x in (q * call.scale, k))
    if call.sigmoid_scale is not None:
        beta = call.sigmoid_scale * beta.sigmoid()
    return Tokens(q, k, v, _log_decay(call, g if g.dim() == v.dim() else g[..., None]), beta[..., None])


def sums_after(g: Tensor) -> Tensor:
    """For each token of g [..., tokens, channels], the sum of g over the later ones.

    It never subtracts running totals, which would lose weak decay next to strong decay, and make NaN of -inf.
    """
    later = torch.zeros_like(g)
    later[..., :-1, :] = g[..., 1:, :].flip(-2).cumsum(-2).flip(-2)
    return later
