"""The causal convolution, with requests of equal length batched together."""

from collections import defaultdict

import torch
from torch.nn.functional import silu

from plait.delta.calls import ConvCall
from plait.delta.eager.batches import groups, load_states, store_rows, token_index, zero_unused_rows
from plait.delta.requests import Request, conv_requests


def _run_group(call: ConvCall, group: list[Request], length: int) -> None:
    channels, width = call.weight.shape
    history = width - 1 if call.state is None else call.state.shape[2]
    index = token_index(group, torch.arange(length, device=call.x.device))
    inputs = torch.cat([load_states(call.state, group, (channels, history), call.x).mT, call.x[index].float()], dim=1)
    out = inputs.new_zeros(len(group), length, channels)
    for tap, weight in enumerate(call.weight.float().T.contiguous()):
        out.addcmul_(inputs.narrow(1, history - (width - 1) + tap, length), weight)
    if call.bias is not None:
        out += call.bias.float()
    call.out[index] = (silu(out) if call.silu else out).to(call.out.dtype)
    store_rows(call.state, [request.slot for request in group], inputs[:, length:].mT)


def launch(call: ConvCall) -> None:
    requests = conv_requests(call)
    zero_unused_rows(call.out, requests)
    by_length = defaultdict(list)
    for request in requests:
        if request.length and not request.skipped:
            by_length[request.length].append(request)
    for length, alike in by_length.items():
        for group in groups(alike, call.weight.shape[0] * (length + call.weight.shape[1])):
            _run_group(call, group, length)
