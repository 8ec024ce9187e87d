"""A layer's decode, verify and commit, one token at a time. Arguments are as for the native functions, unchecked."""

from typing import Any

import torch
from torch import Tensor

from plait.delta.calls import MAX_DRAFTS
from plait.delta.options import BetaGate, Conv, Drafts, Gate, Norm, ReplayRing
from plait.reference.conv_norm import causal_conv, gated_norm
from plait.reference.pool import request_slot, request_tokens
from plait.reference.recurrence import Inputs, final_values, step
from plait.reference.replay import Record, accepted_path, keep, records_of, true_state


def _channels(token: Inputs) -> Tensor:
    return torch.cat([x.flatten() for x in token[:3]])


def _layer_step(
    token: Inputs, S: Tensor, window: Tensor | None, conv: Conv | None, options: tuple[Any, ...]
) -> tuple[Tensor, Tensor | None, Tensor, Record]:
    """(the new state, the convolution's new state, the output before the norm, the step's record)"""
    q, k, v, g, beta = token
    if conv is not None and window is not None:
        weight = conv.weight if isinstance(conv.weight, Tensor) else torch.cat([x.double() for x in conv.weight])
        window = window.to(torch.float64, copy=True)
        y = causal_conv(_channels(token)[None], weight, conv.bias, window[None], activation=conv.activation)[0]
        q, k, v = (
            part.view(x.shape) for part, x in zip(y.split([q.numel(), k.numel(), v.numel()]), (q, k, v), strict=True)
        )
    final = final_values(Inputs(q, k, v, g, beta), *options)
    S, out, d = step(S, *final)
    return S, window, out, (d, final.k[:: len(v) // len(k)], final.g.reshape(g.shape))


def _normed(out: Tensor, norm: Norm | None, token: tuple[int, ...]) -> Tensor:
    return (
        out if norm is None else gated_norm(out, norm.z[token], norm.weight, eps=norm.eps, activation=norm.activation)
    )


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
    conv: Conv | None = None,
    norm: Norm | None = None,
) -> Tensor:
    """`plait.delta_decode` in float64. States and records are rounded to the dtypes of the pools and the ring."""
    out, options = torch.zeros_like(v, dtype=torch.float64), (gate, beta_gate, normalize_qk, scale)
    for request in range(len(q)):
        slot = request_slot(slots, request, pad_slot)
        if slot is None:
            continue
        token = Inputs(*(x[request] for x in (q, k, v, g, beta)))
        before = true_state(state, ring, request, slot), None if conv is None else conv.state[slot]
        _, window, result, record = _layer_step(token, *before, conv, options)
        out[request] = _normed(result, norm, (request,))
        keep(state, ring, request, slot, [record])
        if conv is not None and window is not None:
            conv.state[slot] = window
    return out


def delta_verify(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    parents: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
    gate: Gate | None = None,
    beta_gate: BetaGate | None = None,
    normalize_qk: bool = True,
    scale: float | None = None,
    pad_slot: int = -1,
    ring: ReplayRing | None = None,
    conv: Conv | None = None,
    norm: Norm | None = None,
    snapshots: Tensor | None = None,
    conv_snapshots: Tensor | None = None,
) -> tuple[Tensor, Drafts]:
    """`plait.delta_verify` in float64, with a state for each draft. The entries of absent drafts are zero."""
    out, options = torch.zeros_like(v, dtype=torch.float64), (gate, beta_gate, normalize_qk, scale)
    requests, lead = request_tokens(q, cu_seqlens, batched=q.dim() == 4), q.dim() - 2
    widths = [x.shape[1] for x in (parents, snapshots, q if cu_seqlens is None else None) if x is not None]
    count = widths[0] if widths else MAX_DRAFTS
    d_all, k_all, g_all = (out.new_zeros(len(requests), x.shape[lead], count, *x.shape[lead + 1 :]) for x in (v, k, g))
    paths = out.new_zeros(len(requests), count, dtype=torch.int32)
    inputs = None if conv is None else v.new_zeros(len(requests), count, conv.state.shape[1])
    for request, tokens in enumerate(requests):
        slot = request_slot(slots, request, pad_slot)
        if slot is None:
            continue
        after = {-1: (true_state(state, ring, request, slot), None if conv is None else conv.state[slot], 0)}
        for draft, index in enumerate(tokens):
            token = Inputs(*(x[index] for x in (q, k, v, g, beta)))
            S, window, path = after[draft - 1 if parents is None or draft == 0 else int(parents[request, draft])]
            S, window, result, record = _layer_step(token, S, window, conv, options)
            after[draft] = S, window, path | 1 << draft
            out[index], paths[request, draft] = _normed(result, norm, index), path | 1 << draft
            d_all[request, :, draft], k_all[request, :, draft], g_all[request, :, draft] = record
            for target, value in ((inputs, _channels(token)), (snapshots, S), (conv_snapshots, window)):
                if target is not None and value is not None:
                    target[request, draft] = value
    return out, Drafts(d_all, k_all, g_all, paths, inputs)


def delta_commit(
    state: Tensor,
    drafts: Drafts,
    last: Tensor,
    *,
    slots: Tensor | None = None,
    pad_slot: int = -1,
    ring: ReplayRing | None = None,
    conv_state: Tensor | None = None,
) -> None:
    """`plait.delta_commit` in float64."""
    for request in range(len(last)):
        slot = request_slot(slots, request, pad_slot)
        if slot is None:
            continue
        path = accepted_path(drafts, last, request)
        keep(state, ring, request, slot, records_of(drafts, request, path))
        if conv_state is not None and drafts.x is not None:
            conv_state[slot] = torch.cat([conv_state[slot].double(), drafts.x[request, path].double().T], 1)[
                :, len(path) :
            ]
