"""The delta rule one token at a time, with requests of equal length batched together."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.nn.functional import softplus

from plait.delta.dropin_calls import RecurrentCall
from plait.delta.dropin_values import buffer_rows
from plait.delta.eager.batches import groups, indices, load_states, store_rows, token_index, zero_unused_rows
from plait.delta.eager.tokens import Tokens, load_tokens
from plait.delta.requests import Request, prefill_requests


def _load(call: RecurrentCall, index: tuple[Tensor, Tensor]) -> Tokens:
    tokens = load_tokens(call.as_prefill(), index)
    if call.softplus_beta is None:
        return tokens
    x = (call.g[index].float() + call.dt_bias.float()).reshape(tokens.g.shape)
    rate = call.A_log.float().exp()[:, None]
    return tokens._replace(g=-rate * softplus(x, call.softplus_beta, call.softplus_threshold))


def _record(call: RecurrentCall, slots: list[int | None], index: tuple[Tensor, Tensor], tokens: Tokens) -> None:
    g = tokens.g if call.g.dim() == 4 else tokens.g[..., 0]
    rings = (call.ring_v, call.ring_k, call.ring_g, call.ring_beta)
    for ring, values in zip(rings, (tokens.v, call.k[index], g, tokens.beta[..., 0]), strict=True):
        if ring is not None:
            store_rows(ring[:, :, : values.shape[1]], slots, values[:, : ring.shape[2]].transpose(1, 2))


def _run_group(call: RecurrentCall, group: list[Request], length: int) -> None:
    index = token_index(group, torch.arange(length, device=call.q.device))
    tokens, slots = _load(call, index), [request.slot for request in group]
    _record(call, slots, index, tokens)
    states = load_states(call.state, group, (*call.v.shape[2:], call.k.shape[3]), call.q)
    rows = buffer_rows(call.snapshot_rows, group)
    storing = [place for place, row in enumerate(rows) if row is not None]
    out = torch.empty_like(tokens.v)
    for step in range(length):
        if step and storing and call.parents is not None and call.snapshots is not None:
            parents = call.parents[[group[place].number for place in storing], step]
            states[storing] = call.snapshots[indices([rows[place] for place in storing], parents), parents].float()
        q, k, v, g, beta = (x[:, step] for x in tokens)
        states *= g.exp()[:, :, None]
        d = beta * (v - (k[:, :, None] @ states.mT).squeeze(2))
        states.addcmul_(d[..., None], k[:, :, None])
        out[:, step] = (q[:, :, None] @ states.mT).squeeze(2)
        if storing and call.snapshots is not None:
            store_rows(call.snapshots[:, step], rows, states)
    call.out[index] = out.to(call.out.dtype)
    if call.update_state:
        store_rows(call.state, slots, states)


def launch(call: RecurrentCall) -> None:
    requests = prefill_requests(call.as_prefill())
    zero_unused_rows(call.out, requests)
    by_length = defaultdict(list)
    for request in requests:
        if request.length:
            by_length[request.length].append(request)
    for length, alike in by_length.items():
        for group in groups(alike, call.v.shape[2] * call.k.shape[3] * max(length, call.v.shape[3])):
            _run_group(call, group, length)
