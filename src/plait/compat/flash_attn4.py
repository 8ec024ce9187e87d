"""Drop-ins for FlashAttention 4, `flash_attn.cute`. A bad input is an AssertionError."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait.compat import _flash
from plait.compat._errors import refuse

__all__ = ["flash_attn_combine", "flash_attn_func", "flash_attn_varlen_func", "get_scheduler_metadata"]


def flash_attn_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Callable[..., Any] | None = None,
    score_mod_bwd: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    aux_scalars: Sequence[Any] | None = None,
    block_sparse_tensors: object = None,
    block_sparse_tensors_bwd: object = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Attention over [batch, tokens, heads, dim], or its rank-5 form. Returns `(out, lse)`, or `(out, None)`.

    `out` has q's rank, and `lse` is fp32 [batch, heads, tokens], or [batch, tokens, heads] with `qv`, beside which q
    and k may both be None. An open side of `window_size` is None: a negative side is a real bound unless both are
    negative. Tuning and backward options have no effect.
    """
    function = "flash_attn_func"
    _refuse_mods(function, score_mod, mask_mod, aux_tensors, aux_scalars, gather_kv_indices, block_sparse_tensors)
    splits = _flash.splits_unless_default(num_splits)
    options = _flash.Options(
        softmax_scale, causal, window_size, softcap, return_lse, num_splits=splits, sinks=learnable_sink, qv=qv
    )
    return _attend(function, q, k, v, options)


def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Callable[..., Any] | None = None,
    score_mod_bwd: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    block_sparse_tensors: object = None,
    aux_tensors: Sequence[Tensor] | None = None,
    aux_scalars: Sequence[Any] | None = None,
    return_lse: bool = False,
    scheduler_metadata: object = None,
    seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`flash_attn_func` over packed, dense or paged keys. A packed q gives an `lse` without the batch axis.

    q is packed with `cu_seqlens_q`, and k and v with `cu_seqlens_k`. With a `page_table` they are
    [pages, page_size, kv_heads, dim], and `seqused_k` counts each request's keys.
    """
    function = "flash_attn_varlen_func"
    _refuse_mods(function, score_mod, mask_mod, aux_tensors, aux_scalars, gather_kv_indices, block_sparse_tensors)
    splits = _flash.splits_unless_default(num_splits)
    options = _flash.Options(
        softmax_scale, causal, window_size, softcap, return_lse, num_splits=splits, sinks=learnable_sink, qv=qv
    )
    return _attend(function, q, k, v, options, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, page_table)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
    virtual_batch_idx: Tensor | None = None,
    return_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Merges attention over disjoint sets of keys. Returns `(out, lse)`, or `(out, None)`.

    The parts are [parts, batch, tokens, heads, dim] and fp32 [parts, batch, tokens, heads], or packed without the
    batch axis. Rows that `cu_seqlens` or `seqused` leave out give 0 and -inf. `virtual_batch_idx` only orders
    upstream's work, and has no effect.
    """
    out, lse = _flash.combine(_flash.FA4, out_partial, lse_partial, out, out_dtype, cu_seqlens, seqused)
    return out, lse if return_lse else None


def get_scheduler_metadata(
    max_seqlen_q: int,
    max_seqlen_k: int,
    nheads: int,
    nheads_kv: int,
    headdim: int,
    num_splits: int,
    headdim_v: int | None = None,
    pack_gqa: int | None = None,
    causal: bool = False,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqlen_k_new: int = 0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqlen_k_per_split: int | None = None,
    _arch: int | None = None,
) -> None:
    """Returns None, to pass back as `scheduler_metadata`: plait plans each call on the device."""


def _refuse_mods(
    function: str,
    score_mod: object,
    mask_mod: object,
    aux_tensors: object,
    aux_scalars: object,
    gather_kv_indices: object,
    block_sparse_tensors: object,
) -> None:
    refuse(function, _flash.NO_MODS, score_mod=score_mod, mask_mod=mask_mod)
    refuse(function, _flash.NO_MODS, aux_tensors=aux_tensors, aux_scalars=aux_scalars)
    refuse(function, _flash.NO_MODS, gather_kv_indices=gather_kv_indices, block_sparse_tensors=block_sparse_tensors)


def _attend(
    function: str, q: Any, k: Any, v: Tensor, options: _flash.Options, *ragged: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if q is not None or k is not None or options.qv is None:
        return _flash.attend(function, _flash.FA4, q, k, v, options, *ragged)
    # With no rotary part, the values are the keys too.
    dialect = _flash.FA4._replace(latent_layout=False)
    out, lse = _flash.attend(function, dialect, options.qv, v, v, options._replace(qv=None), *ragged)
    return out, None if lse is None else lse.mT.contiguous()
