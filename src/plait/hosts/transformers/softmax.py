"""Transformers' attention interface, on plait."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from plait.hosts.transformers import refusals
from plait.hosts.transformers.attending import attend_to, is_padded
from plait.hosts.transformers.layouts import Span
from plait.hosts.transformers.masks import Mask
from plait.hosts.transformers.patterns import Pattern
from plait.hosts.transformers.refusals import advice, refuse, why_not_keywords
from plait.hosts.transformers.room import watch_cache, with_room
from plait.hosts.transformers.stock import attend_as_stock, is_training, needs_gradient


def _own_mask(module: nn.Module, keywords: Mapping[str, Any]) -> Mask:
    """Layers such as a vision tower's make no mask, and describe themselves."""
    causal, window = keywords.get("is_causal"), keywords.get("sliding_window")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    reach = None if window is None else window - 1
    return Mask(Pattern(reach, 0 if causal else reach))


def _why_not(module: nn.Module, queries: int, keys: int, mask: Any, keywords: Mapping[str, Any]) -> str | None:
    if refusal := why_not_keywords(keywords, getattr(module, "config", None)):
        return refusal
    if keywords["dropout"]:
        return advice(f"attention dropout ({keywords['dropout']})", "call model.eval()")
    packed = keywords.get("cu_seq_lens_q") is not None
    if mask is None:  # any boundaries count the text's tokens, not this layer's
        fix = "pad the sequences and pass attention_mask"
        return advice(f"a packed batch in {type(module).__name__}", fix) if packed else None
    if not isinstance(mask, Mask):
        return refusals.CUSTOM_MASK
    if mask.pattern.refusal:
        return mask.pattern.refusal
    if mask.layout is not None and mask.key_count != keys:
        return advice(f"a mask for {mask.key_count} keys on {keys}", "give it an entry for each token so far")
    if not packed:
        return refusals.PACKED_BY_POSITION if mask.pattern.packed else None
    if mask.pattern.right == 0 and keys != queries:
        return refusals.PACKED_WITH_CACHE
    return refusals.PACKED_WITH_PADDING if is_padded(mask.layout) else None


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, tokens, dim], the cached keys included, and returns [batch, tokens, heads, dim]."""
    keywords.update(dropout=dropout, scaling=scaling)
    refusal, sinks = _why_not(module, query.shape[2], key.shape[2], attention_mask, keywords), keywords.get("s_aux")
    # With autograd on nothing is refused, since a later layer may need the gradients that this one does not.
    if is_training(module) or needs_gradient(query, key, value, sinks) or (refusal and torch.is_grad_enabled()):
        if not isinstance(attention_mask, Mask):
            return attend_as_stock(module, query, key, value, attention_mask, keywords)
        if attention_mask.stock is None:
            refuse("gradients through a mask that was made under no_grad", "make the mask with autograd on")
        return attend_as_stock(module, query, key, value, attention_mask.stock, keywords)
    if refusal:
        raise NotImplementedError(refusal)

    mask = attention_mask if isinstance(attention_mask, Mask) else _own_mask(module, keywords)
    packed = keywords.get("cu_seq_lens_q") is not None
    if isinstance(mask.layout, Span) and not packed and not torch.compiler.is_compiling():
        watch_cache(module)
        key, value = with_room(key, value)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if torch.is_autocast_enabled(q.device.type):  # the rotary embedding leaves q and k in fp32
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    window = mask.pattern.left, mask.pattern.right
    boundaries = (keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"]) if packed else None
    options = {"scale": scaling, "softcap": keywords.get("softcap"), "sinks": sinks}
    return attend_to(q, k, v, mask.layout, window, boundaries, **options), None
