"""plait has no backward pass, so training, and any call that needs gradients, runs on Transformers' own code."""

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from plait.hosts.transformers.refusals import refuse

IMPLEMENTATION = "plait"
STOCK_CONFIG = "_plait_stock_config"  # the attribute in which `enable` leaves a module's config


def is_training(module: nn.Module) -> bool:
    """True also in a reentrant checkpoint's first pass, which has autograd off but must match the second."""
    if not module.training:
        return False
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return torch.is_grad_enabled()
    # no_grad leaves forward-mode autograd on, and the body of an autograd.Function does not.
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


class StockMask:
    """The mask that another attention implementation would have had, made when a layer first asks for it."""

    def __init__(self, request: Mapping[str, Any]) -> None:
        offset = request["q_offset"]  # a static cache's own counter, which moves on before the mask is made
        self._request = {**request, "q_offset": offset.clone() if isinstance(offset, Tensor) else offset}
        self._made: dict[str, Any] = {}

    def made_for(self, implementation: str) -> Any:
        if implementation not in self._made:
            known = implementation in ALL_MASK_ATTENTION_FUNCTIONS._global_mapping
            make = ALL_MASK_ATTENTION_FUNCTIONS[implementation] if known else lambda **request: None
            self._made[implementation] = make(**self._request)
        return self._made[implementation]


def _implementation(module: nn.Module, keywords: Mapping[str, Any]) -> str:
    config = getattr(module, STOCK_CONFIG, None)
    if config is not None and config._attn_implementation != IMPLEMENTATION:
        return config._attn_implementation or "eager"
    beyond_sdpa = keywords.get("softcap") is not None or keywords.get("s_aux") is not None
    return "eager" if beyond_sdpa or keywords.get("output_attentions") else "sdpa"


def _eager_attention(module: nn.Module) -> Callable[..., Any]:
    """Each model's file has its own."""
    for ancestor in type(module).__mro__:
        if hasattr(sys.modules[ancestor.__module__], "eager_attention_forward"):
            return sys.modules[ancestor.__module__].eager_attention_forward
    refuse(f"gradients in {type(module).__name__}")


def attend_as_stock(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, keywords: Mapping[str, Any]
) -> Any:
    implementation = _implementation(module, keywords)
    if isinstance(mask, StockMask):
        mask = mask.made_for(implementation)
    if isinstance(mask, Tensor):
        mask = mask.to(query.device)
    if implementation == "eager":
        return _eager_attention(module)(module, query, key, value, mask, **keywords)
    if implementation != "sdpa":  # FlashAttention finds its kernels by the name in the layer's config
        module = copy.copy(module)
        module.config = getattr(module, STOCK_CONFIG)
    return ALL_ATTENTION_FUNCTIONS[implementation](module, query, key, value, mask, **keywords)
