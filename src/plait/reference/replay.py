"""A ReplaySSM ring, one record at a time. Arguments are as for the native functions, and are not checked."""

import torch
from torch import Tensor

from plait.delta.options import Drafts, ReplayRing
from plait.reference.pool import request_slot
from plait.reference.recurrence import key_head_of

Record = tuple[Tensor, Tensor, Tensor]  # one step's d, k and g, each starting with its heads


def _place(ring: ReplayRing, request: int, slot: int) -> int:
    """Of the request's cursor."""
    return request if ring.per_request else slot


def _cursor_after(ring: ReplayRing, request: int, slot: int, steps: int) -> int | None:
    """None if the steps flush."""
    cursor = int(ring.cursor[_place(ring, request, slot)]) + steps
    return None if cursor >= ring.d.shape[2] or (ring.flush is not None and ring.flush[request]) else cursor


def records_of(source: ReplayRing | Drafts, row: int, positions: list[int]) -> list[Record]:
    return [(source.d[row, :, j], source.k[row, :, j], source.g[row, :, j]) for j in positions]


def replayed(S: Tensor, records: list[Record]) -> Tensor:
    for d, k, g in records:
        decay, keys = torch.exp(g.double()).reshape(len(d), 1, -1), k.double()[key_head_of(len(k), len(d))]
        S = S * decay + d.double()[:, :, None] * keys[:, None, :]
    return S


def true_state(state: Tensor, ring: ReplayRing | None, request: int, slot: int) -> Tensor:
    live = [] if ring is None else records_of(ring, slot, list(range(int(ring.cursor[_place(ring, request, slot)]))))
    return replayed(state[slot].double(), live)


def keep(state: Tensor, ring: ReplayRing | None, request: int, slot: int, records: list[Record]) -> None:
    """Adds steps to a slot: to its ring if they fit, and otherwise to its state."""
    end = None if ring is None else _cursor_after(ring, request, slot, len(records))
    if ring is None or end is None:
        state[slot] = replayed(true_state(state, ring, request, slot), records)
        return
    for j, record in enumerate(records, end - len(records)):
        ring.d[slot, :, j], ring.k[slot, :, j], ring.g[slot, :, j] = record


def accepted_path(drafts: Drafts, last: Tensor, request: int) -> list[int]:
    bits = 0 if last[request] < 0 else int(drafts.paths[request, int(last[request])])
    return [draft for draft in range(drafts.paths.shape[1]) if bits >> draft & 1]


def _chosen(slots: Tensor, pad_slot: int) -> list[tuple[int, int]]:
    found = [(request, request_slot(slots, request, pad_slot)) for request in range(len(slots))]
    return [(request, slot) for request, slot in found if slot is not None]


def replay_advance(
    ring: ReplayRing, slots: Tensor, *, drafts: Drafts | None = None, last: Tensor | None = None, pad_slot: int = -1
) -> None:
    """`plait.replay_advance`, one request at a time."""
    for request, slot in _chosen(slots, pad_slot):
        steps = 1 if drafts is None or last is None else len(accepted_path(drafts, last, request))
        ring.cursor[_place(ring, request, slot)] = _cursor_after(ring, request, slot, steps) or 0


def replay_flush(state: Tensor, ring: ReplayRing, slots: Tensor, *, pad_slot: int = -1) -> None:
    """`plait.replay_flush` in float64."""
    for request, slot in _chosen(slots, pad_slot):
        state[slot] = true_state(state, ring, request, slot)


def replay_reset(ring: ReplayRing, slots: Tensor, *, pad_slot: int = -1) -> None:
    """`plait.replay_reset`, one request at a time."""
    for request, slot in _chosen(slots, pad_slot):
        ring.cursor[_place(ring, request, slot)] = 0
