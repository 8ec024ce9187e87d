"""Steps kept as records (d, k, g), in a ring or as drafts: replaying them, and adding them to a slot."""

from typing import NamedTuple, overload

import torch
from torch import Tensor

from plait.delta.calls import CommitCall, CursorCall, DecodeCall, VerifyCall
from plait.delta.eager.batches import indices
from plait.delta.eager.tokens import sums_after
from plait.delta.requests import Request, RingCall, cursor_place


class Records(NamedTuple):
    """Each is [rows, heads, records, channels]. k has the key heads, and GDN's g has one channel."""

    d: Tensor
    k: Tensor
    g: Tensor

    def rows(self, index: Tensor) -> "Records":
        return Records(*(x[index].float() for x in self))


@overload
def records_in(d: Tensor, k: Tensor, g: Tensor) -> Records: ...
@overload
def records_in(d: Tensor | None, k: Tensor | None, g: Tensor | None) -> Records | None: ...
def records_in(d: Tensor | None, k: Tensor | None, g: Tensor | None) -> Records | None:
    """Views of a call's ring or drafts, if it has them."""
    if d is None or k is None or g is None:
        return None
    return Records(d, k, g if g.dim() == 4 else g[..., None])


def on_path(bits: Tensor, drafts: int) -> Tensor:
    """Entries of `paths` as masks, [requests, drafts]."""
    return (bits[:, None] >> torch.arange(drafts, device=bits.device) & 1).bool()


def accepted(paths: Tensor, last: Tensor) -> Tensor:
    """Which drafts each request accepts, [requests, drafts]."""
    drafts = paths.shape[1]
    is_last = torch.arange(drafts, device=last.device) == last[:, None]
    return on_path(paths.where(is_last, 0).sum(1), drafts)


def replayed(states: Tensor, records: Records, taken: Tensor) -> Tensor:
    """The states after the records that are `taken`. The others may hold NaN, so they are replaced, not scaled."""
    d, k, g = (x.where(taken[:, None, :, None], 0) for x in records)
    k = k.repeat_interleave(d.shape[1] // k.shape[1], dim=1)
    return (d.mT @ (k * sums_after(g).exp())).addcmul_(states, g.sum(2, keepdim=True).exp())


def cursors_of(call: RingCall, group: list[Request], like: Tensor) -> Tensor:
    """How many live records each request has."""
    places = indices([cursor_place(call, request) for request in group], like)
    return torch.zeros_like(places) if call.ring_cursor is None else call.ring_cursor[places].long()


def true_states(call: DecodeCall | VerifyCall | CommitCall, group: list[Request]) -> Tensor:
    """A copy of each request's checkpoint, moved on by its live records."""
    slots = indices([request.slot for request in group], call.state)
    states, ring = call.state[slots].float(), records_in(call.ring_d, call.ring_k, call.ring_g)
    if ring is None:
        return states
    live = torch.arange(ring.d.shape[2], device=slots.device) < cursors_of(call, group, slots)[:, None]
    return replayed(states, ring.rows(slots), live)


def flushes(call: DecodeCall | CommitCall | CursorCall, group: list[Request], ends: Tensor, length: int) -> Tensor:
    """Which requests write the pool, rather than fill a ring of `length` up to `ends`."""
    if call.ring_flush is None:
        return ends >= length
    return (ends >= length) | (call.ring_flush[indices([request.number for request in group], ends)] != 0)


def keep(call: DecodeCall | CommitCall, group: list[Request], states: Tensor, new: Records, taken: Tensor) -> None:
    """Adds the `taken` records to slots whose true states are `states`: to the ring if they fit, else to the pool."""
    slots = indices([request.slot for request in group], states)
    if (ring := records_in(call.ring_d, call.ring_k, call.ring_g)) is not None:
        cursors = cursors_of(call, group, slots)
        flush = flushes(call, group, cursors + taken.sum(1), ring.d.shape[2])
        rows, columns = (taken & ~flush[:, None]).nonzero(as_tuple=True)
        positions = cursors[rows] + taken.cumsum(1)[rows, columns] - 1
        for target, source in zip(ring, new, strict=True):
            target[slots[rows], :, positions] = source[rows, :, columns].to(target.dtype)
        slots, states, new, taken = slots[flush], states[flush], new.rows(flush), taken[flush]
    call.state[slots] = replayed(states, new, taken).to(call.state.dtype)
