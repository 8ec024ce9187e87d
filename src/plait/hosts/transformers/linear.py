"""The `forward` that a linear-attention layer gets. Each call takes the fastest of three ways that is right for it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from plait.hosts.transformers.layers import Kind
from plait.hosts.transformers.mixer import mix
from plait.hosts.transformers.refusals import cache_in
from plait.hosts.transformers.reroute import reroute
from plait.hosts.transformers.states import plain_entry
from plait.hosts.transformers.stock import is_training, needs_gradient

_PARAMETERS = {"self", "hidden_states", "cache", "cache_params", "attention_mask", "kwargs"}


def _wants_stock(layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """For a call with autograd on."""
    cache = cache_in(keywords)
    if cache is not None and keywords.get("cu_seq_lens_q") is not None:
        return True
    given = [x for x in (*arguments, *keywords.values()) if isinstance(x, Tensor)]
    if cache is not None and layer.layer_idx < len(cache.layers):
        entry = cache.layers[layer.layer_idx]
        given += [*entry.conv_states.values(), *entry.recurrent_states.values()]
    return needs_gradient(*given, *layer.parameters())


def _is_watched(module: nn.Module) -> bool:
    """Whether someone expects this module to be called: a hook, Accelerate, an adapter or another library's kernel."""
    if module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__:
        return True
    return not type(module).__module__.startswith(("transformers.models.", "torch.nn.modules."))


def _can_absorb(layer: nn.Module, kind: Kind) -> bool:
    if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
        return False
    return not any(_is_watched(getattr(layer, name)) for name in ("conv1d", kind.norm, *kind.absorbed))


@functools.cache
def forward_on_plait(stock: Callable[..., Tensor], kind: Kind | None) -> Callable[..., Tensor]:
    rerouted = reroute(stock)
    known = kind if set(inspect.signature(stock).parameters) <= _PARAMETERS else None

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Tensor:
        if is_training(self) or (torch.is_grad_enabled() and _wants_stock(self, arguments, keywords)):
            return stock(self, *arguments, **keywords)
        cache = cache_in(keywords)
        entry = None if cache is None else plain_entry(cache, self.layer_idx)
        if known is None or len(arguments) > 1 or (entry is None and cache is not None) or not _can_absorb(self, known):
            return rerouted(self, *arguments, **keywords)
        x, padding = arguments[0] if arguments else keywords["hidden_states"], keywords.get("attention_mask")
        if padding is not None:
            x = x * padding.unsqueeze(2).to(x.dtype)
        return mix(known, self, x, entry, keywords.get("cu_seq_lens_q"))

    return forward
