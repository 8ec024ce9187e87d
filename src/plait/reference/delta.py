"""The gated delta rule, one token at a time. Arguments are as for the native functions, and are not checked."""

from typing import NamedTuple

import torch
from torch import Tensor

from plait.delta.options import BetaGate, Gate, ReplayRing, Snapshot
from plait.reference.pool import request_slot, request_tokens

CHUNK = 64


class _Inputs(NamedTuple):
    """Final float64 values, each [..., value_heads, channels]. beta has one channel, and so has GDN's g."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor


def _final_values(
    given: _Inputs, gate: Gate | None, beta_gate: BetaGate | None, normalize_qk: bool, scale: float | None
) -> _Inputs:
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
    key_head = _key_heads(k.shape[-2], v.shape[-2])
    return _Inputs(q[..., key_head, :], k[..., key_head, :], v, g, beta[..., None])


def _key_heads(key_heads: int, value_heads: int) -> list[int]:
    """The key head that each value head uses."""
    return [head // (value_heads // key_heads) for head in range(value_heads)]


def _step(S: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One token on the state S [heads, value_dim, key_dim]. Returns the new state, the output and the update d."""
    S = S * torch.exp(g)[:, None, :]
    d = beta * (v - (S * k[:, None, :]).sum(-1))
    S = S + d[:, :, None] * k[:, None, :]
    return S, (S * q[:, None, :]).sum(-1), d


def delta_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
    has_state: Tensor | None = None,
    gate: Gate | None = None,
    beta_gate: BetaGate | None = None,
    normalize_qk: bool = True,
    scale: float | None = None,
    pad_slot: int = -1,
    compute_padding: bool = False,
    update_state: bool = True,
    chunk_states: Tensor | None = None,
    snapshot: Snapshot | None = None,
) -> Tensor:
    """`plait.delta_prefill` in float64. A state is rounded only when it is stored, to the dtype of its destination."""
    inputs = _final_values(_Inputs(q, k, v, g, beta), gate, beta_gate, normalize_qk, scale)
    out = torch.zeros_like(inputs.v)
    next_row = 0
    for request, tokens in enumerate(request_tokens(q, cu_seqlens, batched=q.dim() == 4)):
        first_row, next_row = next_row, next_row + len(tokens[::CHUNK])
        slot = request_slot(slots, request, pad_slot)
        snapshot_after = -1 if snapshot is None else CHUNK * int(snapshot.chunk[request])
        if (slot is None and not compute_padding) or (not tokens and snapshot_after != 0):
            continue
        S = out.new_zeros(*v.shape[-2:], k.shape[-1])
        if state is not None and slot is not None and (has_state is None or has_state[request]):
            S = state[slot].double()
        if snapshot is not None and snapshot_after == 0:
            snapshot.states[request] = S
        for position, token in enumerate(tokens):
            if chunk_states is not None and position % CHUNK == 0:
                chunk_states[first_row + position // CHUNK] = S
            S, out[token], _ = _step(S, *(x[token] for x in inputs))
            if snapshot is not None and snapshot_after == position + 1:
                snapshot.states[request] = S
        if state is not None and slot is not None and update_state and tokens:
            state[slot] = S
    return out


def delta_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    slots: Tensor | None = None,
    gate: Gate | None = None,
    beta_gate: BetaGate | None = None,
    normalize_qk: bool = True,
    scale: float | None = None,
    pad_slot: int = -1,
    ring: ReplayRing | None = None,
) -> Tensor:
    """`plait.delta_decode` in float64. States and records are rounded to the dtypes of the pool and the ring."""
    inputs = _final_values(_Inputs(q, k, v, g, beta), gate, beta_gate, normalize_qk, scale)
    out = torch.zeros_like(inputs.v)
    heads, key_head = v.shape[1], _key_heads(k.shape[1], v.shape[1])
    for request in range(len(q)):
        slot = request_slot(slots, request, pad_slot)
        if slot is None:
            continue
        S = state[slot].double()
        if ring is not None:
            cursor = int(ring.cursor[request])
            for j in range(cursor):
                d_j, k_j, g_j = ring.d[slot, :, j], ring.k[slot, key_head, j], ring.g[slot, :, j].reshape(heads, -1)
                S = S * torch.exp(g_j.double())[:, None, :] + d_j.double()[:, :, None] * k_j.double()[:, None, :]
        S, out[request], d = _step(S, *(x[request] for x in inputs))
        if ring is None or cursor == ring.d.shape[2] - 1 or (ring.flush is not None and ring.flush[request]):
            state[slot] = S
        else:
            ring.d[slot, :, cursor] = d
            ring.k[slot, :, cursor] = inputs.k[request, :: heads // k.shape[1]]
            ring.g[slot, :, cursor] = inputs.g[request].reshape(g.shape[1:])
    return out
