"""Drop-ins for FlashAttention 2, `flash_attn`. A bad input is a RuntimeError.

A negative side of `window_size` is open. `deterministic` and `max_seqlen*` have no effect.
"""

from torch import Tensor

from plait.compat import _flash
from plait.compat._errors import on_behalf_of, refuse
from plait.core.checks import Dims

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_Result = Tensor | tuple[Tensor, Tensor, Tensor]
_BLOCKS = _flash.FA2._replace(names={**_flash.FA2.names, "cache_seqlens": "cu_seqlens_k.diff()"})


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """Attention over [batch, tokens, heads, dim]. Returns `out`, or `(out, lse, S_dmask)`.

    `lse` is fp32 [batch, heads, tokens]. `S_dmask` is empty, as it is upstream without dropout.
    """
    function = "flash_attn_func"
    _refuse_missing(function, alibi_slopes, dropout_p)
    options = _flash.Options(softmax_scale, causal, window_size, softcap, return_attn_probs)
    return _attend(function, q, k, v, options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """`flash_attn_func` with k and v stacked as [batch, tokens, 2, kv_heads, dim]."""
    function = "flash_attn_kvpacked_func"
    _refuse_missing(function, alibi_slopes, dropout_p)
    options = _flash.Options(softmax_scale, causal, window_size, softcap, return_attn_probs)
    k, v = _flash.unstack(function, RuntimeError, "kv", kv, packed=False)
    return _attend(function, q, k, v, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """`flash_attn_func` with q, k and v stacked as [batch, tokens, 3, heads, dim]."""
    function = "flash_attn_qkvpacked_func"
    _refuse_missing(function, alibi_slopes, dropout_p)
    options = _flash.Options(softmax_scale, causal, window_size, softcap, return_attn_probs)
    q, k, v = _flash.unstack(function, RuntimeError, "qkv", qkv, packed=False)
    return _attend(function, q, k, v, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> _Result:
    """`flash_attn_func` over packed [tokens, heads, dim], with an `lse` of [heads, tokens].

    With a `block_table`, k and v are [pages, page_size, kv_heads, dim], and `cu_seqlens_k` only gives the lengths.
    """
    function = "flash_attn_varlen_func"
    _refuse_missing(function, alibi_slopes, dropout_p)
    options = _flash.Options(softmax_scale, causal, window_size, softcap, return_attn_probs)
    if block_table is None:
        return _attend(function, q, k, v, options, cu_seqlens_q, cu_seqlens_k)
    with on_behalf_of(function, {}, RuntimeError):
        Dims(function).boundaries("cu_seqlens_k", cu_seqlens_k)
    out, lse = _flash.attend(
        function, _BLOCKS, q, k, v, options, cu_seqlens_q, seqused_k=cu_seqlens_k.diff(), page_table=block_table
    )
    return _returned(out, lse)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """`flash_attn_varlen_func` with k and v stacked as [tokens, 2, kv_heads, dim]."""
    function = "flash_attn_varlen_kvpacked_func"
    _refuse_missing(function, alibi_slopes, dropout_p)
    options = _flash.Options(softmax_scale, causal, window_size, softcap, return_attn_probs)
    k, v = _flash.unstack(function, RuntimeError, "kv", kv, packed=True)
    return _attend(function, q, k, v, options, cu_seqlens_q, cu_seqlens_k)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """`flash_attn_varlen_func` with q, k and v stacked as [tokens, 3, heads, dim]."""
    function = "flash_attn_varlen_qkvpacked_func"
    _refuse_missing(function, alibi_slopes, dropout_p)
    options = _flash.Options(softmax_scale, causal, window_size, softcap, return_attn_probs)
    q, k, v = _flash.unstack(function, RuntimeError, "qkv", qkv, packed=True)
    return _attend(function, q, k, v, options, cu_seqlens, cu_seqlens)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a cache, after writing any new k and v into it. Returns `out`, or `(out, lse)`.

    The caches are [pages, page_size, kv_heads, dim]; without a `block_table` each page is one request's row, picked by
    `cache_batch_idx`. `cache_seqlens` counts the keys already stored, `cache_leftpad` included, and is not advanced.
    Rotary turns the new keys from that position on, and the queries too if a mask is set; otherwise they all stay at
    that position. q and k themselves are not written.
    """
    _refuse_missing("flash_attn_with_kvcache", alibi_slopes)
    options = _flash.Options(softmax_scale, causal, window_size, softcap, return_softmax_lse, num_splits=num_splits)
    new = _flash.NewTokens(k, v, rotary_cos, rotary_sin, rotary_interleaved)
    ragged = cache_seqlens, cache_batch_idx, cache_leftpad, block_table
    out, lse = _flash.attend_to_cache(_flash.FA2, q, k_cache, v_cache, new, options, *ragged)
    return out if lse is None else (out, lse)


def _refuse_missing(function: str, alibi_slopes: Tensor | None, dropout_p: float = 0.0) -> None:
    refuse(function, "plait is for inference, so pass 0.0", dropout_p=dropout_p or None)
    refuse(function, "only causal, window_size and softcap change the scores", alibi_slopes=alibi_slopes)


def _attend(function: str, q: Tensor, k: Tensor, v: Tensor, options: _flash.Options, *boundaries: Tensor) -> _Result:
    return _returned(*_flash.attend(function, _flash.FA2, q, k, v, options, *boundaries))


def _returned(out: Tensor, lse: Tensor | None) -> _Result:
    return out if lse is None else (out, lse, out.new_empty(0))
