"""The module-level functions that a stock linear-attention layer calls, on plait, for what `mixer` cannot take."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from plait import causal_conv, delta_decode, delta_prefill
from plait.hosts.transformers.refusals import refuse

# Other models use some of the same names with other meanings.
MODELS = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "kimi_linear", "olmo_hybrid")


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """States are [batch, heads, key_dim, value_dim]. `initial_state` is left alone, as a cache may roll back to it."""
    cu_seqlens = cu_seq_lens_q if cu_seqlens is None else cu_seqlens  # Qwen renames the keyword, and Kimi does not
    options: dict[str, Any] = {"cu_seqlens": cu_seqlens, "normalize_qk": use_qk_l2norm_in_kernel}
    batch, tokens, heads, value_dim = v.shape
    state = None if initial_state is None else initial_state.mT
    if not output_final_state:
        return delta_prefill(q, k, v, g, beta, state, update_state=False, **options), None
    # The cache copies a new state's strides, so later steps find it in plait's own layout.
    state = v.new_zeros(batch, heads, value_dim, k.shape[-1], dtype=torch.float32) if state is None else state.clone()
    if tokens == 1:
        out = delta_decode(q[:, 0], k[:, 0], v[:, 0], g[:, 0], beta[:, 0], state, normalize_qk=use_qk_l2norm_in_kernel)
        out = out[:, None]
    else:
        out = delta_prefill(q, k, v, g, beta, state, **options)
    return out, state.mT


def conv_update(
    x: Tensor,
    conv_state: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """x is [batch, channels, tokens]."""
    if activation in ("silu", "swish"):
        return causal_conv(x.mT, weight, bias, conv_state, cu_seqlens=cu_seqlens).mT
    out = causal_conv(x.mT, weight, bias, conv_state, cu_seqlens=cu_seqlens, activation=None).mT
    return out if activation is None else ACT2FN[activation](out)


def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **keywords: Any
) -> Tensor:
    """A warm cache has already put its history in front of x."""
    if keywords.get("dilation", 1) != 1:
        refuse("a dilated convolution")
    return conv_update(x, None, weight, bias, activation, keywords.get("cu_seq_lens_q"))


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": conv,
    "causal_conv1d_update": conv_update,
    "torch_chunk_gated_delta_rule": delta_rule,
    "torch_recurrent_gated_delta_rule": delta_rule,
    "chunk_kimi_delta_attention": delta_rule,
    "recurrent_kimi_delta_attention": delta_rule,
}
