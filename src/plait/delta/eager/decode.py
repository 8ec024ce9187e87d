"""Decode: one step of the recurrence for a group of requests, from the pool or from a checkpoint and its ring."""

import torch
from torch import Tensor

from plait.delta.calls import DecodeCall
from plait.delta.eager.batches import groups, indices, store_rows, zero_unused_rows
from plait.delta.eager.tokens import load_tokens, sums_after
from plait.delta.options import ReplayRing
from plait.delta.requests import Request, decode_requests


def _ring(call: DecodeCall) -> ReplayRing | None:
    """The call's ring, with a channel axis on GDN's g too."""
    if call.ring_d is None or call.ring_k is None or call.ring_g is None or call.ring_cursor is None:
        return None
    g = call.ring_g if call.ring_g.dim() == 4 else call.ring_g[..., None]
    return ReplayRing(call.ring_d, call.ring_k, g, call.ring_cursor, call.ring_flush)


def _replay(checkpoints: Tensor, ring: ReplayRing, slots: Tensor, cursors: Tensor) -> Tensor:
    """The states after the live records. The other records may hold NaN, so they are replaced, not scaled."""
    live = torch.arange(ring.d.shape[2], device=slots.device) < cursors[:, None]
    d, k, g = (x[slots].float().where(live[:, None, :, None], 0) for x in (ring.d, ring.k, ring.g))
    k = k.repeat_interleave(d.shape[1] // k.shape[1], dim=1)
    return checkpoints * g.sum(2, keepdim=True).exp() + d.mT @ (k * sums_after(g).exp())


def _run_group(call: DecodeCall, ring: ReplayRing | None, group: list[Request]) -> None:
    rows = indices([request.row for request in group], call.q)
    slots = indices([request.slot for request in group], call.q)
    q, k, v, g, beta = load_tokens(call, (rows,))
    states = call.state[slots].float()
    if ring is not None:
        cursors = ring.cursor[rows].long()
        states = _replay(states, ring, slots, cursors)

    states *= g.exp()[:, :, None]
    d = beta * (v - (k[:, :, None] @ states.mT).squeeze(2))
    states.addcmul_(d[..., None], k[:, :, None])
    call.out[rows] = (q[:, :, None] @ states.mT).squeeze(2).to(call.out.dtype)

    flushes = [True] * len(group)
    if ring is not None:
        appends = cursors < ring.d.shape[2] - 1
        if ring.flush is not None:
            appends &= ring.flush[rows] == 0
        shared_k = k[:, :: k.shape[1] // ring.k.shape[1]]
        for records, record in ((ring.d, d), (ring.k, shared_k), (ring.g, g)):
            records[slots[appends], :, cursors[appends]] = record[appends].to(records.dtype)
        flushes = (~appends).tolist()
    store_rows(call.state, [each.slot if flush else None for each, flush in zip(group, flushes, strict=True)], states)


def launch(call: DecodeCall) -> None:
    requests, ring = decode_requests(call), _ring(call)
    zero_unused_rows(call.out[:, None], requests)
    for group in groups([request for request in requests if not request.skipped], call.state.shape[1:].numel()):
        _run_group(call, ring, group)
