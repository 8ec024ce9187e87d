"""Decode: one step of the layer for a group of requests, from the pool or from a checkpoint and its ring."""

import torch

from plait.delta.calls import DecodeCall
from plait.delta.eager.batches import groups, indices, zero_unused_rows
from plait.delta.eager.layer import conv_inputs, run_token, shifted
from plait.delta.eager.records import keep, true_states
from plait.delta.requests import Request, decode_requests


def _run_group(call: DecodeCall, group: list[Request]) -> None:
    index = (indices([request.row for request in group], call.q),)
    slots = indices([request.slot for request in group], call.q)
    taken = torch.ones_like(slots, dtype=torch.bool)[:, None]
    states, windows = true_states(call, group), None
    if call.conv_state is not None:  # before the output, which may overwrite v
        windows = call.conv_state[slots]
        call.conv_state[slots] = shifted(windows, conv_inputs(call, index)[:, None], taken).to(windows.dtype)
    keep(call, group, states, run_token(call, index, states, windows), taken)


def launch(call: DecodeCall) -> None:
    requests = decode_requests(call)
    zero_unused_rows(call.out[:, None], requests)
    for group in groups([request for request in requests if not request.skipped], call.state.shape[1:].numel()):
        _run_group(call, group)
