"""The gated delta rule over whole sequences. Arguments are as for the native function, and are not checked."""

import torch
from torch import Tensor

from plait.delta.options import BetaGate, Gate, Snapshot
from plait.reference.pool import request_slot, request_tokens
from plait.reference.recurrence import Inputs, final_values, step

CHUNK = 64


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
    inputs = final_values(Inputs(q, k, v, g, beta), gate, beta_gate, normalize_qk, scale)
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
            S, out[token], _ = step(S, *(x[token] for x in inputs))
            if snapshot is not None and snapshot_after == position + 1:
                snapshot.states[request] = S
        if state is not None and slot is not None and update_state and tokens:
            state[slot] = S
    return out
