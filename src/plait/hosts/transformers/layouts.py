"""Where the keys that count lie in a padded batch or a half-filled cache, in the forms that the kernels take."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

PAGE_SIZE = 16


class Span(NamedTuple):
    """One range of keys for each row. Both ends are always given, so that one compiled kernel serves every batch."""

    first_key: Tensor
    ends: Tensor
    padded: bool


class Picks(NamedTuple):
    """The keys that each row's one query sees, wherever they lie. Finding them reads nothing back from the device."""

    order: Tensor  # [batch, keys], with those keys first
    counts: Tensor


class Runs(NamedTuple):
    """Any padding, as a paged batch: each row's real keys, moved to its front, are the cache.

    Every query sees one range of those keys, so the queries fall into runs that each make a request. A run is either
    causal, or flat: all of its queries see the same keys, as padding after the last real token does.
    """

    key_order: Tensor  # [batch, a whole number of pages]
    page_table: Tensor  # [runs, pages]
    cu_seqlens: Tensor
    first_key: Tensor
    causal_ends: Tensor | None  # where each run's keys end: at `first_key` for runs of the other kind
    flat_ends: Tensor | None


class Unread(NamedTuple):
    """Under torch.compile: what an op must read back when the graph runs, to choose between a `Span` and `Runs`."""

    real: Tensor | None  # [batch, keys] marks the keys that are no padding
    ends: Tensor
    departures: Tensor | None  # from `guess_pattern`


Layout = Span | Picks | Runs | Unread | None


def ends_at(end: int | Tensor, batch: int, device: torch.device) -> Tensor:
    if isinstance(end, Tensor):
        return end.to(torch.int32).repeat(batch)
    return torch.full((batch,), end, dtype=torch.int32, device=device)


def unpadded(ends: Tensor) -> Span:
    return Span(torch.zeros_like(ends), ends, padded=False)


def pick(seen: Tensor) -> Picks:
    return Picks((~seen).byte().argsort(dim=1, stable=True), seen.sum(1))


def _runs(real: Tensor, queries: int, left: int | None, right: int | None) -> Runs:
    """`real` [batch, keys] marks the keys that are no padding. The queries are the last positions."""
    batch, keys = real.shape
    before = F.pad(real.cumsum(1), (1, 0))  # how many real keys lie before each position
    position = torch.arange(keys - queries, keys, device=real.device)
    # Windows count positions, padding included, so their width in real keys varies.
    start = before[:, torch.zeros_like(position) if left is None else (position - left).clamp(min=0)]
    end = before[:, torch.full_like(position, keys) if right is None else (position + right + 1).clamp(max=keys)]
    causal = real[:, keys - queries :] if right == 0 else torch.zeros_like(end, dtype=torch.bool)

    same_start, same_end = start.diff() == 0, end.diff() == 0
    slides = same_start if left is None else same_start | ((end - start)[:, 1:] == left + 1)
    continues = (causal[:, 1:] == causal[:, :-1]) & torch.where(causal[:, 1:], slides, same_start & same_end)
    firsts = F.pad(~continues, (1, 0), value=True).flatten().nonzero().squeeze(1)
    cu_seqlens = F.pad(firsts, (0, 1), value=batch * queries)
    start, end, causal = start.flatten()[firsts], end.flatten()[cu_seqlens[1:] - 1], causal.flatten()[firsts]

    pages = -(-keys // PAGE_SIZE)
    return Runs(
        key_order=F.pad((~real).byte().argsort(dim=1, stable=True), (0, pages * PAGE_SIZE - keys)),
        page_table=((firsts // queries)[:, None] * pages + torch.arange(pages, device=real.device)).int(),
        cu_seqlens=cu_seqlens.int(),
        first_key=start.int(),
        causal_ends=torch.where(causal, end, start).int() if causal.any() else None,
        flat_ends=None if causal.all() else torch.where(causal, start, end).int(),
    )


def read_layout(real: Tensor, queries: int, left: int | None, right: int | None) -> Span | Runs:
    """Waits for the device, to see where the padding is. The arguments are those of `_runs`."""
    whole, left_padded = torch.stack([real.all(), (real[:, 1:] >= real[:, :-1]).all()]).tolist()
    if not left_padded:
        return _runs(real, queries, left, right)
    ends = ends_at(real.shape[1], len(real), real.device)
    return unpadded(ends) if whole else Span((~real).sum(1, dtype=torch.int32), ends, padded=True)
