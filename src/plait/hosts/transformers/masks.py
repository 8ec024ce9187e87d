"""Turns a model's mask into attention arguments, once for each forward pass, so that no layer waits for the device."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

from plait.hosts.transformers.layouts import Layout, Unread, ends_at, pick, read_layout, unpadded
from plait.hosts.transformers.patterns import Pattern, evaluate, guess_pattern, is_plain, read_pattern
from plait.hosts.transformers.refusals import CUSTOM_MASK, advice, refuse
from plait.hosts.transformers.stock import StockMask

_DEFAULTS = {"q_offset": 0, "kv_offset": 0, "mask_function": masking_utils.causal_mask_function, "attention_mask": None}


class Mask(NamedTuple):
    """What the layers get in place of a mask tensor. As a tuple, it follows a model that is spread over devices."""

    pattern: Pattern
    layout: Layout = None  # None if every key counts
    key_count: int = 0  # that the layout was made for
    stock: StockMask | None = None  # if autograd was on

    @property
    def ndim(self) -> int:
        """`generate` may make the masks ahead of the model, which then takes those of four axes as finished."""
        return 4

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(advice(f"models that work on their attention mask (mask.{name})"))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            refuse("models that work on their attention mask (mask[...])")
        return tuple.__getitem__(self, index)

    def __radd__(self, scores: Any) -> NoReturn:
        refuse("models that work on their attention mask (scores + mask)")


def _plan(request: Mapping[str, Any]) -> tuple[Pattern, Layout]:
    queries, keys, first = request["q_length"], request["kv_length"], request["kv_offset"]
    rule, padding, compiling = request["mask_function"], request["attention_mask"], torch.compiler.is_compiling()
    if padding is not None and padding.dim() != 2:
        return Pattern(None, None, refusal=CUSTOM_MASK), None
    unreadable = compiling and not is_plain(rule)
    # Transformers forbids that skip in a step on a static cache, which may be captured in a graph.
    may_be_captured = compiling or not request.get("allow_is_causal_skip", True)
    if queries == 1 and may_be_captured and (padding is not None or unreadable):
        return Pattern(None, None), pick(evaluate(request)[:, 0])

    pattern, departures = guess_pattern(request) if unreadable else (read_pattern(rule), None)
    sees_all = pattern.left is None and pattern.right is None
    if pattern.refusal or (sees_all and padding is None and departures is None):
        return pattern, None
    # A static cache has rows beyond the last query, and counts the filled ones on the device.
    end = keys if sees_all else request["q_offset"] + queries - first
    if pattern.right and (isinstance(end, Tensor) or end != keys):
        return pattern._replace(refusal=advice("a two-sided window on keys that go past the queries")), None
    if not isinstance(end, Tensor) and end > keys:
        fix = "give the mask an entry for each token so far, and a static cache room for them"
        return pattern._replace(refusal=advice(f"{end} tokens on an attention_mask or cache of {keys}", fix)), None

    real = None if padding is None else masking_utils.prepare_padding_mask(padding, keys, first)[:, first:]
    if real is not None and not compiling:
        return pattern, read_layout(real[:, : int(end)], queries, pattern.left, pattern.right)
    ends = ends_at(end, request["batch_size"], request["device"])
    return pattern, unpadded(ends) if real is None and departures is None else Unread(real, ends, departures)


def plan_mask(**request: Any) -> Mask:
    """Transformers' mask interface. `attention_mask` [batch, tokens so far] is true for real tokens."""
    request = _DEFAULTS | request
    if isinstance(request["attention_mask"], Mask):
        return request["attention_mask"]
    pattern, layout = _plan(request)
    stock = StockMask(request) if torch.is_grad_enabled() else None
    if pattern.refusal and stock is None:
        raise NotImplementedError(pattern.refusal)
    return Mask(pattern, layout, request["kv_length"], stock)
