"""SGLang's front ends to FlashAttention 3 and 4. Here `ver` only picks whose rules apply."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from plait.compat import _flash
from plait.compat._errors import fail_as, refuse
from plait.softmax.options import Window

_VARLEN, _KVCACHE = "flash_attn_varlen_func", "flash_attn_with_kvcache"
_NO_ONLY_QV = "pass qv as q, and v as both k and v"
_NO_BLOCK_SCALES = "quantise to float8_e4m3fn with one scale for each KV head, and pass k_descale and v_descale"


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
    [heads, tokens] or [batch, heads, tokens], or has heads last with `qv` and `ver=4`.
    """
    dialect = _dialect(_VARLEN, ver, mask_mod)
    refuse(_VARLEN, _NO_ONLY_QV, only_qv=only_qv)
    refuse(_VARLEN, _NO_BLOCK_SCALES, sfq=sfq, sfk=sfk, sfv=sfv)
    refuse(_VARLEN, _flash.NO_MODS, score_mod=score_mod, aux_tensors=aux_tensors, rel_bias=rel_bias)
    options = _flash.Options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        return_softmax_lse,
        attention_chunk=attention_chunk,
        num_splits=_flash.splits_unless_default(num_splits),
        sinks=sinks,
        qv=qv,
        descales=(q_descale, k_descale, v_descale),
        out=out,
    )
    ragged = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, page_table
    out, lse = _flash.attend(_VARLEN, dialect, q, k, v, options, *ragged)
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
    The other arguments are as in `plait.compat.flash_attn3`.
    """
    dialect = _dialect(_KVCACHE, ver, mask_mod)
    refuse(_KVCACHE, _NO_ONLY_QV, only_qv=only_qv)
    refuse(_KVCACHE, _NO_BLOCK_SCALES, sfq=sfq, sfk=sfk, sfv=sfv)
    refuse(_KVCACHE, _flash.NO_MODS, score_mod=score_mod, aux_tensors=aux_tensors, rel_bias=rel_bias)
    if ver == 4:
        fix = "only ver=3 has it"
        refuse(_KVCACHE, fix, k=k, v=v, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad)
        refuse(_KVCACHE, fix, rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_seqlens=rotary_seqlens)
    options = _flash.Options(
        softmax_scale,
        causal,
        window_size,
        softcap,
        return_softmax_lse,
        attention_chunk=attention_chunk,
        num_splits=num_splits,
        sinks=sinks,
        qv=qv,
        descales=(q_descale, k_descale, v_descale),
        out=out,
    )
    new = _flash.NewTokens(k, v, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new, rotary_seqlens)
    ragged = cache_seqlens, cache_batch_idx, cache_leftpad, page_table, cu_seqlens_q
    out, lse = _flash.attend_to_cache(dialect, q, k_cache, v_cache, new, options, *ragged)
    return out if lse is None else (out, lse)


def _dialect(function: str, ver: int, mask_mod: object) -> _flash.Dialect:
    refuse(function, _flash.NO_MODS, mask_mod=mask_mod)
    if ver not in (3, 4):
        fail_as(RuntimeError, function, f"Unknown flash attention version {ver}", "pass ver=3 or ver=4")
    return _flash.SGLANG4 if ver == 4 else _flash.SGLANG3
