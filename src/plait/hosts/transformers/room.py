"""Leaves room at the end of a DynamicCache's keys, so that a step adds a row and does not copy all the others.

The kernels are given the whole buffer and a length. So their arguments keep their shapes, and the calls their
shortcuts. The cache holds a view of the filled rows. Only the latest view knows its buffer, and whoever appends to it
first takes that away: no row that anyone can see is ever overwritten, whatever is cropped, shared or copied.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from plait.hosts.transformers.refusals import cache_in
from plait.hosts.transformers.stock import IMPLEMENTATION

ROOM_HOOK = "_plait_room_hook"
_BUFFER = "_plait_buffer"
_ROWS = 256  # a buffer grows by so many at a time


def with_room(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """The buffers that these are the first rows of, if they have any."""
    if _BUFFER in vars(key) and _BUFFER in vars(value):
        return vars(key)[_BUFFER], vars(value)[_BUFFER]
    return key, value


def _extended(past: Tensor, new: Tensor) -> Tensor:
    buffer = vars(past).pop(_BUFFER, None)
    (batch, heads, filled, dim), added = past.shape, new.shape[2]
    rows = -(-(filled + added) // _ROWS) * _ROWS
    if buffer is None or buffer.shape[2] != rows or buffer.is_inference() != torch.is_inference_mode_enabled():
        buffer = past.new_empty(batch, heads, rows, dim)
        buffer.narrow(2, 0, filled).copy_(past)
    buffer.narrow(2, filled, added).copy_(new)
    whole = buffer.narrow(2, 0, filled + added)
    vars(whole)[_BUFFER] = buffer
    return whole


def _continues(past: Tensor | None, new: Tensor) -> bool:
    if type(past) is not Tensor or type(new) is not Tensor or past.dim() != 4 or new.dim() != 4:
        return False
    same_rows = past.shape[:2] == new.shape[:2] and past.shape[3] == new.shape[3]
    return same_rows and past.dtype == new.dtype and past.device == new.device


def _update(layer: Any, key: Tensor, value: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
    """Stands in for one call of the layer's `update`, so that between steps the cache is wholly Transformers' own."""
    del layer.update
    # A full window keeps its length anyway.
    slides = layer.is_sliding and layer.cumulative_length + key.shape[2] >= layer.sliding_window
    if slides or torch.is_grad_enabled() or not (_continues(layer.keys, key) and _continues(layer.values, value)):
        return layer.update(key, value, *arguments, **keywords)
    layer.keys, layer.values = _extended(layer.keys, key), _extended(layer.values, value)
    if layer.is_sliding:
        layer.cumulative_length += key.shape[2]
    return layer.keys, layer.values


def _offer_room(module: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> None:
    if torch.compiler.is_compiling() or module.config._attn_implementation != IMPLEMENTATION:
        return
    cache = cache_in(keywords)
    if type(cache) is DynamicCache and not cache.offloading and module.layer_idx < len(cache.layers):
        layer = cache.layers[module.layer_idx]
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and "update" not in vars(layer):
            layer.update = functools.partial(_update, layer)


def watch_cache(module: nn.Module) -> None:
    """For an attention layer's later calls. The attention interface is not told of the cache, but a hook is."""
    if ROOM_HOOK not in vars(module) and hasattr(module, "config") and type(getattr(module, "layer_idx", None)) is int:
        vars(module)[ROOM_HOOK] = module.register_forward_pre_hook(_offer_room, with_kwargs=True)
