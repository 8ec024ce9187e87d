"""The steps that join the pieces of a sequence, in PyTorch."""

from itertools import pairwise

import torch
from torch import Tensor

from plait.distributed.delta.calls import CorrectCall, FoldCall, Place, Span, Step, StoreCall


def _exact(x: Tensor) -> Tensor:
    """For a product, which in fp32 would follow the caller's TF32 setting. Apple's GPUs have neither that nor fp64."""
    return x.float() if x.is_mps else x.double()


def fold(call: FoldCall) -> None:
    _, value_dim, key_dim = call.replies.shape
    heads = torch.arange(call.heads, device=call.maps.device)

    def read(first: int, stride: int, rows: int) -> Tensor:
        return _exact(call.maps[first + heads[:, None] * stride + torch.arange(rows, device=heads.device)])

    steps, finals = [Step(*row) for row in call.steps.tolist()], [Place(*row) for row in call.finals.tolist()]
    for sequence, (first, stop) in enumerate(pairwise(call.chains.tolist())):
        state = None
        for step in steps[first:stop]:
            added = read(step.added, step.map_stride, value_dim)
            state = added if state is None else added + state @ read(step.transition, step.map_stride, key_dim)
            places = [Place(step.reply, step.reply_stride)]
            if step.reply < 0:
                places = [Place(place.first + sequence, place.stride) for place in finals]
            for place in places:
                call.replies[place.first + heads * place.stride] = state.float()


def correct(call: CorrectCall) -> None:
    slots = call.slots.tolist()
    for span in map(Span._make, call.spans.tolist()):
        if slots[span.piece] >= 0:
            tokens = span.row, slice(span.start, span.start + span.length)
            share = torch.einsum("thk,hvk->thv", _exact(call.readouts[tokens]), _exact(call.states[span.state]))
            call.out[tokens] += share


def store(call: StoreCall) -> None:
    slots = (call.sequences if call.slots is None else call.slots[call.sequences]).tolist()
    for final, slot in zip(call.finals, slots, strict=True):
        if 0 <= slot < len(call.pool) and slot != call.pad_slot:
            call.pool[slot] = final
