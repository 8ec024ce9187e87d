"""The calls that `generate` makes on an enabled model: any batch, padded on the left, on a dynamic or static cache."""

import importlib
import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.cache_utils import DynamicCache, LinearAttentionLayer

from plait.core.checks import fail
from plait.hosts.transformers.attending import attend_to
from plait.hosts.transformers.functions import MODELS
from plait.hosts.transformers.layers import KINDS, kind_of
from plait.hosts.transformers.layouts import Picks, unpadded
from plait.hosts.transformers.linear import forward_on_plait
from plait.startup.model import Attention, Linear, Model
from plait.startup.rehearsal import CONTEXTS, PREFILLS, REQUESTS, Serving, decodes, indices

_HIDDEN = 16  # no kernel sees it
_ALIGNED = 16  # kernels are compiled for strides that are multiples of this, and not for their values
_MOST_PICKS = 1 << 22  # entries of a table, which is really allocated


def _batches() -> Iterator[tuple[int, int]]:
    """(rows, tokens in each)"""
    return ((requests, -(-tokens // requests)) for tokens, requests in PREFILLS)


def _stock_layer(model_type: str, shape: Linear, dtype: torch.dtype) -> Any:
    """Transformers' own, since it decides the layouts of the projections and which weights stay in fp32."""
    name = model_type.removesuffix("_text")
    if name not in MODELS:
        fail("warmup", f"plait runs no linear layers of Transformers' {model_type!r} models", "choose another host")
    config = AutoConfig.for_model(name).get_text_config()
    config.hidden_size, config.linear_conv_kernel_dim = _HIDDEN, shape.conv_width
    config.linear_num_heads = config.linear_num_value_heads = shape.value_heads
    config.linear_head_dim = config.linear_key_head_dim = shape.key_dim
    config.linear_num_key_heads, config.linear_value_head_dim = shape.key_heads, shape.value_dim
    config.linear_allow_neg_eigval = shape.beta_gate == "double_sigmoid"
    classes = vars(importlib.import_module(f"transformers.models.{name}.modeling_{name}"))
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        return next(classes[kind] for kind in KINDS if kind in classes)(config, 0).eval()
    finally:
        torch.set_default_dtype(usual)


def _linear(model_type: str, shape: Linear, dtype: torch.dtype) -> None:
    layer = _stock_layer(model_type, shape, dtype)
    forward = forward_on_plait(type(layer).forward, kind_of(layer))
    keyword = "cache" if "cache" in inspect.signature(layer.forward).parameters else "cache_params"
    steps = {(requests, 1) for requests, _ in decodes(shape, torch.float32)}
    for batch, tokens in sorted({*_batches(), *steps}):
        cache = DynamicCache()
        cache.layers = [LinearAttentionLayer()]
        for length in (tokens, 1):
            forward(layer, torch.empty(batch, length, _HIDDEN, dtype=dtype), **{keyword: cache})


def _attention(shape: Attention, dtype: torch.dtype) -> None:
    def cached(batch: int, keys: int, dim: int) -> Tensor:
        """Its rows overlap, so it takes little memory."""
        return torch.empty_strided((batch, keys, shape.kv_heads, dim), (_ALIGNED, _ALIGNED, _ALIGNED, 1), dtype=dtype)

    sinks = torch.empty(shape.heads, dtype=dtype) if shape.sinks else None
    call = partial(attend_to, window=(None, 0), boundaries=None, scale=None, softcap=shape.softcap, sinks=sinks)
    for batch, tokens in sorted({*_batches(), *((requests, 1) for requests in REQUESTS)}):
        q = torch.empty(batch, tokens, shape.heads, shape.dim, dtype=dtype)
        for keys in sorted({max(context, tokens) for context in CONTEXTS}):
            k, v = cached(batch, keys, shape.dim), cached(batch, keys, shape.value_dim)
            call(q, k, v, unpadded(indices(batch)))
            if tokens == 1 and 1 < keys <= _MOST_PICKS // batch:
                call(q, k, v, Picks(indices(batch, keys).long(), indices(batch).long()))


def rehearse(model: Model, serving: Serving) -> None:
    if serving != Serving(serving.dtype, torch.float32, serving.dtype, page_size=None, ring=0, drafts=0):
        problem = "Transformers has its own caches, so state_dtype, kv_dtype, page_size, ring and drafts do not apply"
        fail("warmup", problem, "leave them out")
    if model.linear:
        _linear(str(model.config.get("model_type")), model.linear, serving.dtype)
    if model.attention:
        _attention(model.attention, serving.dtype)
