"""The convolution over drafts: each token's window is gathered from the history and the drafts, laid end to end."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from plait.delta.dropin_calls import DraftConvCall
from plait.delta.dropin_values import buffer_rows
from plait.delta.eager.batches import groups, indices, store_rows, zero_unused_rows
from plait.delta.requests import Request, conv_requests


def _parents(first_child: list[int], next_sibling: list[int]) -> list[int]:
    parents = [0] * len(first_child)
    for draft, (child, sibling) in enumerate(zip(first_child, next_sibling, strict=True)):
        if child >= 0:
            parents[child] = draft
        if sibling >= 0:
            parents[sibling] = parents[draft]
    return parents


def _window_places(parents: Tensor | None, requests: int, call: DraftConvCall) -> Tensor:
    """[requests, tokens, width]: where each token's inputs lie, oldest first."""
    width = call.weight.shape[1]
    everything = torch.arange(width - 1 + call.x.shape[1], device=call.x.device).repeat(requests, 1)
    before, places = everything - 1, [everything[:, width - 1 :]]
    if parents is not None:
        before[:, width:] = parents[:, 1:] + width - 1
    while len(places) < width:
        places.insert(0, before.gather(1, places[0]))
    return torch.stack(places, 2)


def _run_group(call: DraftConvCall, group: list[Request]) -> None:
    numbers, slots = indices([request.number for request in group], call.x), [request.slot for request in group]
    history = torch.arange(call.weight.shape[1] - 1, device=call.x.device)
    if call.accepted is not None:
        history = history + call.accepted[numbers, None] - 1
    inputs = torch.cat([call.state[indices(slots, call.x)[:, None], :, history].float(), call.x[numbers].float()], 1)
    parents = None
    if call.first_child is not None and call.next_sibling is not None:
        links = call.first_child[numbers].tolist(), call.next_sibling[numbers].tolist()
        parents = torch.tensor(list(map(_parents, *links)), device=call.x.device)
        store_rows(call.parents, numbers.tolist(), parents)

    each = torch.arange(len(group), device=call.x.device)[:, None, None]
    windows = inputs[each, _window_places(parents, len(group), call)].mT
    out = (windows * call.weight.float()).sum(3)
    if call.bias is not None:
        out += call.bias.float()
    call.out[numbers] = (silu(out) if call.silu else out).to(call.out.dtype)
    if call.windows is not None:
        store_rows(call.windows[:, : call.x.shape[1]], buffer_rows(call.window_rows, group), windows[..., 1:])
    kept = inputs[:, call.x.shape[1] if call.accepted is None else 1 :].mT
    store_rows(call.state[:, :, : kept.shape[2]], slots, kept)


def launch(call: DraftConvCall) -> None:
    requests = conv_requests(call.as_conv())
    zero_unused_rows(call.out, requests)
    active = [request for request in requests if request.length and not request.skipped]
    for group in groups(active, call.x.shape[1] * call.weight.numel()):
        _run_group(call, group)
