"""One token of the gated delta rule."""

from typing import NamedTuple

import torch
from torch import Tensor

from plait.delta.options import BetaGate, Gate


class Inputs(NamedTuple):
    """Final float64 values, each [..., value_heads, channels]. beta has one channel, and so has GDN's g."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor


def final_values(
    given: Inputs, gate: Gate | None, beta_gate: BetaGate | None, normalize_qk: bool, scale: float | None
) -> Inputs:
    q, k, v, g, beta = (x.double() for x in given)
    if normalize_qk:
        q = q / torch.sqrt((q * q).sum(-1, keepdim=True) + 1e-6)
        k = k / torch.sqrt((k * k).sum(-1, keepdim=True) + 1e-6)
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    if g.dim() < v.dim():
        g = g[..., None]
    if gate is not None:
        x = g if gate.dt_bias is None else g + gate.dt_bias.double().reshape(g.shape[-2:])
        A = 1.0 if gate.A_log is None else torch.exp(gate.A_log.double())[:, None]
        softplus = torch.logaddexp(x, torch.zeros_like(x))
        g = -A * softplus if gate.lower_bound is None else gate.lower_bound * torch.sigmoid(A * x)
    if beta_gate is not None:
        beta = {"sigmoid": 1, "double_sigmoid": 2}[beta_gate] * torch.sigmoid(beta)
    key_head = key_head_of(k.shape[-2], v.shape[-2])
    return Inputs(q[..., key_head, :], k[..., key_head, :], v, g, beta[..., None])


def key_head_of(key_heads: int, value_heads: int) -> list[int]:
    """The key head that each value head uses."""
    return [head // (value_heads // key_heads) for head in range(value_heads)]


def step(S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One token on the state S [heads, value_dim, key_dim]. Returns the new state, the output and the update d."""
    S = S * torch.exp(g)[:, None, :]
    d = beta * (v - (S * k[:, None, :]).sum(-1))
    S = S + d[:, :, None] * k[:, None, :]
    return S, (S * q[:, None, :]).sum(-1), d
