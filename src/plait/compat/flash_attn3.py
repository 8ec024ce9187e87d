"""Drop-ins for FlashAttention 3, `flash_attn_interface`. A bad input is a RuntimeError.

A negative side of `window_size` is open. `qv`, shaped like the output, adds qv.v to each score. Inputs in
float8_e4m3fn stand for themselves times their descales, fp32 [batch, kv_heads], and such a q gives a bf16 output.
Tuning options and `max_seqlen*` have no effect.
"""

import torch
from torch import Tensor

from plait.compat import _flash

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over [batch, tokens, heads, dim]. Returns `out`, or `(out, lse)` with fp32 [batch, heads, tokens]."""
    options = _flash.Options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        return_attn_probs,
        attention_chunk=attention_chunk,
        num_splits=_flash.splits_unless_default(num_splits),
        qv=qv,
        descales=(q_descale, k_descale, v_descale),
    )
    out, lse = _flash.attend("flash_attn_func", _flash.FA3, q, k, v, options)
    return out if lse is None else (out, lse)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`flash_attn_func` on [batch, tokens, 3, heads, dim], or on [batch, tokens, num_heads_q + 2 * kv_heads, dim]."""
    function, descales = "flash_attn_qkvpacked_func", (q_descale, k_descale, v_descale)
    if isinstance(qkv, Tensor) and qkv.dim() == 4:
        q, k, v = _flash.split_heads(function, qkv, num_heads_q)
    else:  # upstream checks these shapes in Python
        q, k, v = _flash.unstack(function, AssertionError, "qkv", qkv, packed=False)
    options = _flash.Options(
        softmax_scale, causal, window_size, softcap, return_attn_probs, attention_chunk, descales=descales
    )
    out, lse = _flash.attend(function, _flash.FA3, q, k, v, options)
    return out if lse is None else (out, lse)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`flash_attn_func` with q packed by `cu_seqlens_q`, which gives an `lse` of [heads, tokens], and k and v likewise.

    `seqused_q` and `seqused_k` shorten each request. The rows of q that they leave out give 0 and -inf.
    """
    options = _flash.Options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        return_attn_probs,
        attention_chunk=attention_chunk,
        num_splits=_flash.splits_unless_default(num_splits),
        qv=qv,
        descales=(q_descale, k_descale, v_descale),
    )
    ragged = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k
    out, lse = _flash.attend("flash_attn_varlen_func", _flash.FA3, q, k, v, options, *ragged)
    return out if lse is None else (out, lse)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: object = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor, None, None]:
    """Attention over a cache, after writing any new k and v into it. Returns `out`, or `(out, lse, None, None)`.

    The caches are [pages, page_size, kv_heads, dim]; without a `page_table` each page is one request's row.
    `cache_batch_idx` picks those rows, or the table's. `cache_seqlens` counts the keys already stored, `cache_leftpad`
    included, and is not advanced. Rotary turns the new keys from that position on, or from `rotary_seqlens`, and the
    queries too if a mask is set; otherwise they all stay at that position. q and k themselves are not written.
    Where the result has None, upstream has its splits' scratch.
    """
    options = _flash.Options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        return_softmax_lse,
        attention_chunk=attention_chunk,
        num_splits=num_splits,
        qv=qv,
        descales=(q_descale, k_descale, v_descale),
    )
    new = _flash.NewTokens(k, v, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new, rotary_seqlens)
    ragged = cache_seqlens, cache_batch_idx, cache_leftpad, page_table, cu_seqlens_q
    out, lse = _flash.attend_to_cache(_flash.FA3, q, k_cache, v_cache, new, options, *ragged)
    return out if lse is None else (out, lse, None, None)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges attention over disjoint sets of keys. Returns `(out, lse)`.

    The parts are [parts, batch, tokens, heads, dim] and fp32 [parts, batch, tokens, heads]: `lse` has heads last too.
    """
    return _flash.combine(_flash.FA3, out_partial, lse_partial, out, out_dtype)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """Returns a placeholder to pass back as `scheduler_metadata`: plait plans each call on the device.

    It is an int32 tensor of one zero, since engines copy it into a buffer for their CUDA graphs.
    """
    return cache_seqlens.new_zeros(1, dtype=torch.int32)
