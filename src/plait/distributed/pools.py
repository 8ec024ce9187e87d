"""A rank's own pool of states: its checks, and what each piece finds in it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from plait.core import op
from plait.core.backend import forced_backend
from plait.delta import values
from plait.delta.requests import Request
from plait.distributed.requests import Requests


class Pool(NamedTuple):
    state: Tensor
    slots: Tensor | None  # for each sequence of the whole batch, like `has_state`
    has_state: Tensor | None
    pad_slot: int


class Found(NamedTuple):
    """For each of a rank's pieces."""

    states: Tensor  # a copy of its sequence's slot, which means nothing unless it `resumes`
    slots: Tensor  # its place in `states`: -1 for padding, and out of range if its sequence's slot is
    resumes: Tensor


def check_pool(function: str, pool: Pool | None, lengths: Sequence[int], written: bool) -> dict[str, object]:
    """Checks the slots where one device would, and returns what the ranks must agree on. Their slots may differ."""
    facts: dict[str, object] = {"whether there is a state": pool is not None}
    if pool is None or not (op.reads_values(pool.state.device) or forced_backend() == "torch"):
        return facts
    slots = range(len(lengths)) if pool.slots is None else pool.slots.tolist()
    flags = [True] * len(lengths) if pool.has_state is None else pool.has_state.tolist()
    padding = [slot < 0 or slot == pool.pad_slot for slot in slots]
    users = [
        Request(number, 0, 0, length, slot, resumes=True, skipped=False)
        for number, (length, slot) in enumerate(zip(lengths, slots, strict=True))
        if length and not padding[number]
    ]
    values.check_slots(function, users, pool.state, written)
    return facts | {"which sequences are padding": padding, "has_state": list(map(bool, flags))}


def look_up(pool: Pool, requests: Requests, compute_padding: bool = False) -> Found:
    """Reads nothing back. With `compute_padding`, padding has a place like any piece, and starts from zero."""
    state, sequences, places = pool.state, requests.sequences, requests.numbers
    resumes = torch.ones_like(sequences, dtype=torch.bool) if pool.has_state is None else pool.has_state[sequences] != 0
    if pool.slots is None:
        return Found(state[sequences], places, resumes)
    slots = pool.slots[sequences]
    real = (slots >= 0) & (slots != pool.pad_slot)
    places = places.masked_fill(slots >= len(state), len(places)).where(real, places if compute_padding else -1)
    states = state[slots.clamp(0, len(state) - 1)] if len(state) else state.new_empty(len(slots), *state.shape[1:])
    return Found(states, places, resumes & real)
