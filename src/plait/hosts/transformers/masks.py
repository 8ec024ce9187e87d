"""Turns a model's mask into attention arguments, once for each forward pass, so that no layer waits for the device."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils

from plait.hosts.transformers.refusals import advice, refuse, refuse_custom_mask

PAGE_SIZE = 16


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


class Mask(NamedTuple):
    """What the layers get in place of a mask tensor. As a tuple, it follows a model that is spread over devices."""

    left: int | None  # a query sees this many positions back, or all of them
    right: int | None
    first_key: Tensor | None = None  # for padding on the left alone
    runs: Runs | None = None
    packed: bool = False  # positions restart, so the layer must be given boundaries

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(advice(f"models that work on their attention mask (mask.{name})"))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            refuse("models that work on their attention mask (mask[...])")
        return tuple.__getitem__(self, index)


def _tightest(bounds: list[int | None]) -> int | None:
    return min([bound for bound in bounds if bound is not None], default=None)


def _pattern(rule: Callable[..., Any]) -> Mask:
    """One of Transformers' mask functions, before any padding."""
    if rule is masking_utils.causal_mask_function:
        return Mask(None, 0)
    if rule is masking_utils.bidirectional_mask_function:
        return Mask(None, None)
    maker = rule.__qualname__.partition(".")[0]
    if rule.__module__ == masking_utils.__name__:
        captured = inspect.getclosurevars(rule).nonlocals
        if maker == "sliding_window_overlay":
            return Mask(captured["sliding_window"] - 1, None)
        if maker == "sliding_window_bidirectional_overlay":
            return Mask(captured["sliding_window"], captured["sliding_window"])
        if maker == "and_masks":
            parts = [_pattern(part) for part in captured["mask_functions"]]
            left, right = _tightest([part.left for part in parts]), _tightest([part.right for part in parts])
            return Mask(left, right, packed=any(part.packed for part in parts))
        if maker == "remap_positions_for_packed_sequence":  # within a sequence, distances stay as they are
            return _pattern(captured["mask_function"])
        if maker == "packed_sequence_mask_function":  # torch.compile adds this rule whatever the positions
            return Mask(None, None, packed=bool(captured["packed_sequence_mask"].any()))
    refuse(f"this model's mask pattern ({maker})")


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


def plan_mask(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Mask:
    """Transformers' mask interface. `attention_mask` [batch, tokens so far] is true for real tokens."""
    pattern = _pattern(mask_function)
    left, right = pattern.left, pattern.right
    has_positions = left is not None or right is not None
    if isinstance(q_offset, Tensor) or (has_positions and q_offset + q_length != kv_offset + kv_length):
        refuse(
            "a static cache, or an attention_mask longer than the tokens",
            "use the default DynamicCache and one mask entry for each token so far",
        )
    if attention_mask is None:
        return pattern
    if attention_mask.dim() != 2:
        refuse_custom_mask()
    real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    real = real[:, kv_offset : kv_offset + kv_length]
    unpadded, left_padded = torch.stack([real.all(), (real[:, 1:] >= real[:, :-1]).all()]).tolist()
    if unpadded:
        return pattern
    if left_padded:
        return Mask(left, right, first_key=(~real).sum(1, dtype=torch.int32))
    return Mask(left, right, runs=_runs(real, q_length, left, right))
