"""Reads a window out of the rule by which Transformers says which keys a query sees."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from plait.hosts.transformers.refusals import advice


class Pattern(NamedTuple):
    left: int | None  # a query sees this many positions back, or all of them
    right: int | None
    packed: bool = False  # positions restart, so the layer must be given boundaries
    refusal: str | None = None  # if the rule is no window


def _tightest(bounds: list[int | None]) -> int | None:
    return min([bound for bound in bounds if bound is not None], default=None)


def is_plain(rule: Callable[..., Any]) -> bool:
    """Other rules are closures, which torch.compile cannot look into."""
    return rule is masking_utils.causal_mask_function or rule is masking_utils.bidirectional_mask_function


def read_pattern(rule: Callable[..., Any]) -> Pattern:
    if is_plain(rule):
        return Pattern(None, 0 if rule is masking_utils.causal_mask_function else None)
    maker = rule.__qualname__.partition(".")[0]
    if rule.__module__ == masking_utils.__name__:
        captured = inspect.getclosurevars(rule).nonlocals
        if maker == "sliding_window_overlay":
            return Pattern(captured["sliding_window"] - 1, None)
        if maker == "sliding_window_bidirectional_overlay":
            return Pattern(captured["sliding_window"], captured["sliding_window"])
        if maker == "and_masks":
            lefts, rights, packed, refusals = zip(*map(read_pattern, captured["mask_functions"]), strict=True)
            return Pattern(_tightest([*lefts]), _tightest([*rights]), any(packed), next(filter(None, refusals), None))
        if maker == "remap_positions_for_packed_sequence":  # within a sequence, distances stay as they are
            return read_pattern(captured["mask_function"])
        if maker == "packed_sequence_mask_function":
            return Pattern(None, None, packed=bool(captured["packed_sequence_mask"].any()))
    return Pattern(None, None, refusal=advice(f"this model's mask pattern ({maker})"))


def evaluate(request: Mapping[str, Any]) -> Tensor:
    """[batch, queries, keys]: whether the query sees the key. `request` is what the mask interface was given."""
    in_full = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return masking_utils.sdpa_mask(**{**request, **in_full})[:, 0]


def guess_pattern(request: Mapping[str, Any]) -> tuple[Pattern, Tensor]:
    """For a rule that cannot be read: its likely window, and each query's last key on which they differ, or -1."""
    size, two_sided = request.get("local_size"), "allow_is_bidirectional_skip" in request
    left, right = (size, size) if two_sided else (None if size is None else size - 1, 0)
    keys = torch.arange(request["kv_length"], device=request["device"])
    queries = torch.arange(request["q_length"], device=request["device"]) + request["q_offset"] - request["kv_offset"]
    ahead = keys - queries[:, None]
    inside = torch.ones_like(ahead, dtype=torch.bool)
    if left is not None:
        inside = inside & (ahead >= -left)
    if right is not None:
        inside = inside & (ahead <= right)
    differs = evaluate({**request, "attention_mask": None}) != inside
    return Pattern(left, right), torch.where(differs, keys, -1).amax(2)
