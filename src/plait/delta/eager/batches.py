"""Moves a group of requests' tokens and states between the caller's tensors and dense fp32 batches."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from plait.delta.requests import Request

_GROUP_ELEMENTS = 2**22  # bounds each temporary, so that a large batch never copies a whole pool


def groups(requests: list[Request], elements_each: int) -> Iterator[list[Request]]:
    size = max(1, _GROUP_ELEMENTS // max(1, elements_each))
    return (requests[first : first + size] for first in range(0, len(requests), size))


def indices(values: Sequence[int | None], like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device=like.device)


def token_index(group: list[Request], offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Indexes [batch, tokens, ...] at `offsets` from each request's start, giving [requests, offsets, ...]."""
    rows = indices([request.row for request in group], offsets)
    starts = indices([request.start for request in group], offsets)
    return rows[:, None], starts[:, None] + offsets


def load_states(pool: Tensor | None, group: list[Request], shape: Sequence[int], like: Tensor) -> Tensor:
    """The state that each request starts from. A slot that none resumes from is not read: it may hold NaN."""
    states = like.new_zeros((len(group), *shape), dtype=torch.float32)
    resuming = [place for place, request in enumerate(group) if request.resumes]
    if pool is not None and resuming:
        states[resuming] = pool[indices([group[place].slot for place in resuming], pool)].float()
    return states


def store_rows(target: Tensor | None, rows: Sequence[int | None], values: Tensor) -> None:
    """Writes `values[place]` to `target[rows[place]]`, except where the row is None."""
    places = [place for place, row in enumerate(rows) if row is not None]
    if target is not None and places:
        chosen = values if len(places) == len(values) else values[places]
        target[indices([rows[place] for place in places], target)] = chosen.to(target.dtype)


def zero_unused_rows(out: Tensor, requests: list[Request]) -> None:
    """Zeroes the tokens of `out` [batch, tokens, ...] that are padding or come after the last request."""
    for request in requests:
        if request.skipped:
            out[request.row, request.start : request.start + request.length] = 0
    out[:, requests[-1].start + requests[-1].length if requests else 0 :] = 0
