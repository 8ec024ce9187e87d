"""Prefill: a group of requests goes through its chunks in step, and each drops out when it ends."""

from itertools import accumulate

import torch
from torch import Tensor

from plait.delta.calls import SNAPSHOT_TOKENS, PrefillCall
from plait.delta.eager.batches import groups, indices, load_states, store_rows, token_index, zero_unused_rows
from plait.delta.eager.chunk import run_chunk
from plait.delta.eager.tokens import Tokens, load_tokens
from plait.delta.requests import Request, prefill_requests


def _advance(call: PrefillCall, group: list[Request], states: Tensor, done: int) -> Tensor:
    """Runs the chunk after each request's first `done` tokens. Writes its outputs and returns the next states."""
    width = min(SNAPSHOT_TOKENS, 1 << (group[0].length - done - 1).bit_length())
    offsets = torch.arange(done, done + width, device=states.device)
    last = indices([request.length - 1 for request in group], states)[:, None]
    # Past its end a request repeats its own last token, which g = beta = 0 makes harmless.
    real = offsets <= last
    rows, positions = token_index(group, offsets.minimum(last))
    q, k, v, g, beta = load_tokens(call, (rows, positions))
    g, beta = (x.where(real[..., None, None], 0) for x in (g, beta))
    out, states = run_chunk(states, Tokens(*(x.transpose(1, 2).contiguous() for x in (q, k, v, g, beta))))
    call.out[rows.expand_as(real)[real], positions[real]] = out.transpose(1, 2)[real].to(call.out.dtype)
    return states


def _run_group(call: PrefillCall, group: list[Request], first_rows: list[int], snapshots: list[int]) -> None:
    """`group` is sorted longest first, so the requests that go on are always a prefix of it."""
    states = load_states(call.state, group, (*call.v.shape[2:], call.k.shape[3]), call.v)
    for chunk in range(group[0].chunks + 1):
        wanted = [request.number if snapshots[request.number] == chunk else None for request in group]
        store_rows(call.snapshot_states, wanted, states)
        going = sum(request.chunks > chunk for request in group)
        if call.update_state and chunk > 0:
            store_rows(call.state, [request.slot for request in group[going:]], states[going:])
        group, states = group[:going], states[:going]
        if group:
            store_rows(call.chunk_states, [first_rows[request.number] + chunk for request in group], states)
            states = _advance(call, group, states, chunk * SNAPSHOT_TOKENS)


def launch(call: PrefillCall) -> None:
    requests = prefill_requests(call)
    zero_unused_rows(call.out, requests)
    first_rows = [0, *accumulate(request.chunks for request in requests)]
    snapshots = [-1] * len(requests) if call.snapshot_chunk is None else call.snapshot_chunk.tolist()
    working = [each for each in requests if not each.skipped and (each.length or snapshots[each.number] >= 0)]
    working.sort(key=lambda request: -request.length)
    heads, value_dim, key_dim = *call.v.shape[2:], call.k.shape[3]
    for group in groups(working, heads * max(value_dim, SNAPSHOT_TOKENS) * max(key_dim, SNAPSHOT_TOKENS)):
        _run_group(call, group, first_rows, snapshots)
