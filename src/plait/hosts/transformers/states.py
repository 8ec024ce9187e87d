"""A linear-attention layer's entry in a Transformers cache, as the pools that plait updates in place."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, LinearAttentionLayer, StaticCache

from plait.hosts.transformers.layers import Heads

_FIELDS = """
    number_of_states conv_states recurrent_states is_conv_states_initialized is_recurrent_states_initialized
    has_previous_state conv_kernel_size cumulative_length_linear device dtype record_past
"""
_KNOWN_ENTRIES = set(vars(LinearAttentionLayer())) <= set(_FIELDS.split())  # or this version keeps more up to date


def plain_entry(cache: Any, index: int) -> Any:
    """The layer's entry, if it is no more than the latest states."""
    if not _KNOWN_ENTRIES or type(cache) not in (DynamicCache, StaticCache) or index >= len(cache.layers):
        return None
    entry = cache.layers[index]
    return entry if type(entry) is LinearAttentionLayer and not (entry.record_past or cache.offloading) else None


def _start(entry: Any, x: Tensor, heads: Heads, channels: int, width: int) -> None:
    # The entry allocates tensors like these, strides and all. So its [key_dim, value_dim] is a view of plait's layout.
    if entry.is_conv_states_initialized[0]:
        entry.conv_states[0].zero_()
    else:
        entry.lazy_initialization(conv_states=x.new_empty(len(x), channels, width))
    if entry.is_recurrent_states_initialized[0]:
        entry.recurrent_states[0].zero_()
    else:
        like = x.new_empty(len(x), heads.values, heads.value_dim, heads.key_dim, dtype=torch.float32)
        entry.lazy_initialization(recurrent_states=like.mT)
    entry.has_previous_state[0] = True


def advance(entry: Any, x: Tensor, heads: Heads, conv_weight: Tensor) -> tuple[Tensor, Tensor]:
    """Counts the tokens of the projection x, and returns the pools of the convolution and the delta rule."""
    if not entry.has_previous_state[0]:
        _start(entry, x, heads, *conv_weight.shape)
    history = entry.conv_states[0]
    if history.shape[0] != x.shape[0]:  # a pool may have spare slots, so plait itself would not mind
        raise ValueError(f"the cache holds a batch of {history.shape[0]}, not {x.shape[0]}: start a new cache")
    if hasattr(entry, "cumulative_length_linear"):
        entry.cumulative_length_linear.add_(x.shape[1])
    return history, entry.recurrent_states[0].mT
