"""SGLang's front ends to FlashAttention 3 and 4. Here `ver` only picks whose rules apply."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait.compat import _flash
from plait.compat._errors import fail_as, on_behalf_of, refuse
from plait.core.checks import INDICES, Dims, fail
from plait.core.errors import InputError
from plait.softmax import checks
from plait.softmax.ops import SignedWindow, append_kv, attention, paged_attention
from plait.softmax.options import PagedOptions, Window

_VARLEN, _KVCACHE = "flash_attn_varlen_func", "flash_attn_with_kvcache"
_VARLEN_ALIASES = {**_flash.ALIASES, "k_cache": "k", "v_cache": "v", "cache_seqlens": "seqused_k"}
_KVCACHE_ALIASES = {
    **_flash.ALIASES,
    "seqused_k": "cache_seqlens",
    "first_key": "cache_leftpad",
    "cu_seqlens": "cu_seqlens_k_new",
}
_ROW_ALIASES = {**_KVCACHE_ALIASES, "page_table": "cache_batch_idx"}


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    only_qv: bool = False,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    sfq: Tensor | None = None,
    sfk: Tensor | None = None,
    sfv: Tensor | None = None,
    rel_bias: Tensor | None = None,
    rel_bias_prep_cache: object = None,
    ver: int = 3,
    out: Tensor | None = None,
    mask_mod: Callable[..., Any] | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over packed, dense or paged keys. Returns `out`, or `(out, lse)`.

    q is packed (rank 3 or 5) with `cu_seqlens_q` and dense (rank 4 or 5) without, and so are k and v by `cu_seqlens_k`.
    With a `page_table` they are [pages, page_size, kv_heads, dim]. `out` has q's rank, and `lse` is fp32
    [heads, tokens] or [batch, heads, tokens].
    """
    input_error = _check_version(_VARLEN, ver, mask_mod)
    refuse(_VARLEN, _flash.NO_QV, qv=qv, only_qv=only_qv)
    refuse(_VARLEN, _flash.NO_FP8, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    refuse(_VARLEN, _flash.NO_FP8, sfq=sfq, sfk=sfk, sfv=sfv)
    refuse(_VARLEN, _flash.NO_MODS, score_mod=score_mod, aux_tensors=aux_tensors, rel_bias=rel_bias)
    with on_behalf_of(_VARLEN, _VARLEN_ALIASES, input_error):
        paged, packed_k = page_table is not None, cu_seqlens_k is not None
        if paged and packed_k:
            fail(_VARLEN, "page_table is not supported with cu_seqlens_k", "pass the key counts as seqused_k")
        x = _flash.usual_ranks(
            _VARLEN, q, k, v, out, packed_q=cu_seqlens_q is not None, packed_k=packed_k, cached=paged
        )
        options: PagedOptions = {
            "cu_seqlens_q": cu_seqlens_q,
            "seqused_q": seqused_q,
            "causal": causal,
            "window": _window(_VARLEN, window_size, causal, ver),
            "chunk": attention_chunk or None,
            "scale": softmax_scale,
            "softcap": softcap,
            "sinks": sinks,
            "num_splits": _flash.forced_splits(num_splits),
            "out": x.out,
        }
        if page_table is None:
            result = attention(
                x.q, x.k, x.v, cu_seqlens_k=cu_seqlens_k, seqused_k=seqused_k, return_lse=return_softmax_lse, **options
            )
        else:
            lengths = _cache_lengths(_VARLEN, seqused_k, page_table, k)
            result = paged_attention(x.q, k, v, page_table, lengths, return_lse=return_softmax_lse, **options)
    return _returned(result, x, out)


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
    window_size: Window = (-1, -1),
    attention_chunk: int | None = None,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: object = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    only_qv: bool = False,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    sfq: Tensor | None = None,
    sfk: Tensor | None = None,
    sfv: Tensor | None = None,
    rel_bias: Tensor | None = None,
    rel_bias_prep_cache: object = None,
    ver: int = 3,
    out: Tensor | None = None,
    max_seqlen_k: int | None = None,
    mask_mod: Callable[..., Any] | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a cache, after writing any new k and v into it. Returns `out`, or `(out, lse)`.

    The caches are [pages, page_size, kv_heads, dim]; without a `page_table` each page is one request's row, picked by
    `cache_batch_idx`. `cache_seqlens` counts the keys already stored, `cache_leftpad` included, and is not advanced.
    """
    input_error = _check_version(_KVCACHE, ver, mask_mod)
    if ver == 4:
        fix = "only ver=3 has it"
        refuse(_KVCACHE, fix, k=k, v=v, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad)
    fix = "rotate q and k before the call"
    refuse(_KVCACHE, fix, rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_seqlens=rotary_seqlens)
    refuse(_KVCACHE, _flash.NO_QV, qv=qv, only_qv=only_qv)
    refuse(_KVCACHE, _flash.NO_FP8, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    refuse(_KVCACHE, _flash.NO_FP8, sfq=sfq, sfk=sfk, sfv=sfv)
    refuse(_KVCACHE, _flash.NO_MODS, score_mod=score_mod, aux_tensors=aux_tensors, rel_bias=rel_bias)
    if page_table is not None:
        refuse(_KVCACHE, "with a page_table, pass page_table[cache_batch_idx]", cache_batch_idx=cache_batch_idx)
    with on_behalf_of(_KVCACHE, _ROW_ALIASES if page_table is None else _KVCACHE_ALIASES, input_error):
        x = _flash.usual_ranks(_KVCACHE, q, k_cache, v_cache, out, packed_q=cu_seqlens_q is not None, cached=True)
        options: PagedOptions = {
            "cu_seqlens_q": cu_seqlens_q,
            "first_key": cache_leftpad,
            "causal": causal,
            "window": _window(_KVCACHE, window_size, causal, ver),
            "chunk": attention_chunk or None,
            "scale": softmax_scale,
            "softcap": softcap,
            "sinks": sinks,
            "num_splits": _flash.forced_splits(num_splits),
            "out": x.out,
        }
        appends = k is not None or v is not None
        if page_table is None:
            requests = x.q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.numel() - 1
            page_table = _rows_as_pages(k_cache, cache_batch_idx, requests, appends)
        if page_table is None:
            lengths = _repeated(cache_seqlens, k_cache) if isinstance(cache_seqlens, int) else cache_seqlens
            result = attention(x.q, k_cache, v_cache, seqused_k=lengths, return_lse=return_softmax_lse, **options)
        else:
            lengths = _cache_lengths(_KVCACHE, cache_seqlens, page_table, k_cache)
            if appends:
                if k is None or v is None or cache_seqlens is None:
                    fail(_KVCACHE, "appending needs k, v and cache_seqlens", "pass all three, or neither k nor v")
                _check_attention(x, page_table, lengths, options)
                append_kv(k, v, k_cache, v_cache, page_table, lengths, cu_seqlens=cu_seqlens_k_new)
                lengths = lengths + (k.shape[1] if cu_seqlens_k_new is None else cu_seqlens_k_new.diff())
            result = paged_attention(
                x.q, k_cache, v_cache, page_table, lengths, return_lse=return_softmax_lse, **options
            )
    return _returned(result, x, out)


def _check_version(function: str, ver: int, mask_mod: object) -> type[Exception]:
    """Returns the type of exception that this version raises for a bad input."""
    refuse(function, _flash.NO_MODS, mask_mod=mask_mod)
    if ver not in (3, 4):
        fail_as(RuntimeError, function, f"Unknown flash attention version {ver}", "pass ver=3 or ver=4")
    return AssertionError if ver == 4 else InputError


def _window(function: str, window_size: Window, causal: bool, ver: int) -> Window | None:
    left, right = _flash.window_sides(function, window_size)
    if ver == 3:
        return None if left is None or left < 0 else left, None if right is None or right < 0 else right
    # SGLang's copy of FA4 drops a window that would hold no key. Any other negative side is a real bound.
    right = 0 if causal else right
    return None if left is not None and right is not None and left + right < 0 else SignedWindow(left, right)


def _repeated(length: int, rows: Tensor) -> Tensor:
    return torch.full(rows.shape[:1], length, dtype=torch.int32, device=rows.device)


def _cache_lengths(function: str, lengths: int | Tensor | None, page_table: Tensor, k_cache: Tensor) -> Tensor:
    """Without `lengths`, every page of the table is full."""
    if lengths is None or isinstance(lengths, int):
        Dims(function).check("page_table", page_table, "requests max_pages", INDICES)
        return _repeated(page_table.shape[1] * k_cache.shape[1] if lengths is None else lengths, page_table)
    return lengths


def _rows_as_pages(k_cache: Tensor, cache_batch_idx: Tensor | None, requests: int, appends: bool) -> Tensor | None:
    """The page table of an unpaged cache, or None if dense attention can read the cache as it is."""
    if cache_batch_idx is not None:
        Dims(_KVCACHE).check("cache_batch_idx", cache_batch_idx, "requests", INDICES)
        return cache_batch_idx.unsqueeze(1)
    if k_cache.shape[0] != requests:
        problem = f"k_cache has {k_cache.shape[0]} rows, but there are {requests} requests"
        fail(_KVCACHE, problem, "pass cache_batch_idx to pick their rows, or a page table")
    return torch.arange(requests, dtype=torch.int32, device=k_cache.device).unsqueeze(1) if appends else None


def _check_attention(x: _flash.Activations, page_table: Tensor, lengths: Tensor, options: PagedOptions) -> None:
    """Runs the checks of `paged_attention` early, so that a bad call appends nothing."""
    dims = Dims(_KVCACHE)
    checks.check_queries(dims, x.q, options["cu_seqlens_q"])
    checks.check_cache(dims, x.k, x.v, page_table, lengths, x.q.dtype)
    checks.check_heads(dims, "k_cache")
    scale, softcap, causal = options["scale"], options["softcap"], options["causal"]
    checks.scalars(dims, scale, softcap, causal, options["window"], options["chunk"], options["num_splits"])
    dims.optional("cache_leftpad", options["first_key"], "requests", INDICES)
    dims.optional("sinks", options["sinks"], "heads")
    axes = "requests q_tokens heads value_dim" if x.q.dim() == 4 else "q_tokens heads value_dim"
    dims.optional("out", x.out, axes, (x.q.dtype, torch.float32))


def _returned(
    result: Tensor | tuple[Tensor, Tensor], x: _flash.Activations, out: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    written, lse = result if isinstance(result, tuple) else (result, None)
    out = x.like_q(written) if out is None else out
    return out if lse is None else (out, lse)
