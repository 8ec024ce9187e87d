"""Transformers' attention interface, on plait."""

from typing import Any

import torch
from torch import Tensor, nn

from plait import attention, paged_attention
from plait.hosts.transformers.masks import PAGE_SIZE, Mask, Runs
from plait.hosts.transformers.refusals import PASS_BOUNDARIES, refuse, refuse_custom_mask, refuse_keywords


def _attend_in_runs(q: Tensor, k: Tensor, v: Tensor, runs: Runs, left: int | None, **options: Any) -> Tensor:
    rows = torch.arange(len(q), device=q.device)[:, None]
    k, v = (x[rows, runs.key_order].reshape(-1, PAGE_SIZE, *x.shape[2:]) for x in (k, v))
    options.update(cu_seqlens_q=runs.cu_seqlens, first_key=runs.first_key)
    parts = [
        paged_attention(q.flatten(0, 1), k, v, runs.page_table, ends, window=window, **options)
        for ends, window in ((runs.causal_ends, (left, 0)), (runs.flat_ends, None))
        if ends is not None
    ]
    return sum(parts[1:], parts[0]).unflatten(0, q.shape[:2])  # each part is zero on the other's runs


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim], the cached keys included, and returns [batch, tokens, heads, dim]."""
    refuse_keywords(keywords)
    if dropout:
        refuse(f"attention dropout ({dropout})", "call model.eval()")
    mask = attention_mask
    if mask is None:  # layers such as a vision tower's make no mask, and describe themselves
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        reach = None if sliding_window is None else sliding_window - 1
        mask = Mask(reach, 0 if causal else reach)
    if not isinstance(mask, Mask):
        refuse_custom_mask()
    if cu_seq_lens_q is None and mask.packed:
        refuse("a packed batch with only position_ids that restart", PASS_BOUNDARIES)
    if cu_seq_lens_q is not None and attention_mask is None:  # the boundaries count the text's tokens, not this layer's
        refuse(f"a packed batch in {type(module).__name__}", "pad the sequences and pass attention_mask")
    if cu_seq_lens_q is not None and (mask.first_key is not None or mask.runs is not None):
        refuse("a packed batch with padding", "drop attention_mask")

    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if torch.is_autocast_enabled(q.device.type):  # the rotary embedding leaves q and k in fp32
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if mask.runs is not None:
        return _attend_in_runs(q, k, v, mask.runs, mask.left, **options), None
    out = q.new_empty(*q.shape[:3], v.shape[3])  # contiguous, since some models go on to view it
    options["window"] = mask.left, mask.right
    if cu_seq_lens_q is None:
        attention(q, k, v, first_key=mask.first_key, out=out, **options)
    else:
        q, k, v, rows = (x.flatten(0, 1) for x in (q, k, v, out))
        attention(q, k, v, cu_seqlens_q=cu_seq_lens_q, cu_seqlens_k=cu_seq_lens_k, out=rows, **options)
    return out, None
