"""Verify: a group of requests goes through its drafts in step, each draft replaying its ancestors' records."""

import torch
from torch import Tensor

from plait.delta.calls import VerifyCall
from plait.delta.eager import commit
from plait.delta.eager.batches import groups, indices, token_index, zero_unused_rows
from plait.delta.eager.layer import conv_inputs, run_token, shifted
from plait.delta.eager.records import Records, on_path, records_in, replayed, true_states
from plait.delta.requests import Request, verify_requests


def _ancestors(call: VerifyCall, numbers: Tensor, draft: int) -> Tensor:
    """The path of each parent of `draft`, which is empty for the pool."""
    if call.parents is None or draft == 0:
        return torch.full_like(numbers, (1 << draft) - 1, dtype=torch.int32)
    parents = call.parents[numbers, draft].long()
    return call.drafts_paths[numbers, parents].where(parents >= 0, 0)


def _run_draft(call: VerifyCall, drafts: Records, group: list[Request], states: Tensor, draft: int) -> None:
    numbers = indices([request.number for request in group], states)
    index = tuple(x[:, 0] for x in token_index(group, indices([draft], states)))
    ancestors = _ancestors(call, numbers, draft)
    taken, windows = on_path(ancestors, call.drafts_paths.shape[1]), None
    if call.conv_state is not None and call.drafts_x is not None:
        call.drafts_x[numbers, draft] = conv_inputs(call, index)
        slots = indices([request.slot for request in group], states)
        windows = shifted(call.conv_state[slots], call.drafts_x[numbers], taken)
    record = run_token(call, index, replayed(states, drafts.rows(numbers), taken), windows)
    for target, source in zip(drafts, record, strict=True):
        target[numbers, :, draft] = source[:, :, 0]
    call.drafts_paths[numbers, draft] = ancestors | 1 << draft


def launch(call: VerifyCall) -> None:
    requests, drafts = verify_requests(call), records_in(call.drafts_d, call.drafts_k, call.drafts_g)
    zero_unused_rows(call.out, requests)
    call.drafts_paths.zero_()
    # Longest first, so that the requests that go on are always a prefix of their group.
    working = sorted([each for each in requests if each.length and not each.skipped], key=lambda each: -each.length)
    for group in groups(working, call.state.shape[1:].numel()):
        states = true_states(call, group)
        for draft in range(group[0].length):
            going = sum(request.length > draft for request in group)
            _run_draft(call, drafts, group[:going], states[:going], draft)
    if call.snapshots is not None:
        commit.launch(call.snapshot_call())
