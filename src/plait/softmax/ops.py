"""The public softmax attention functions."""

from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from plait.core.checks import INDICES, Dims
from plait.core.op import Op
from plait.core.shortcut import shortcut
from plait.softmax import checks, eager, indices, samples
from plait.softmax.calls import AppendCall, AttentionCall, MergeCall
from plait.softmax.options import E4M3, AttentionOptions, PagedOptions, Window

_ATTENTION = Op(
    "attention",
    AttentionCall,
    writes=("out", "lse"),
    eager=eager.attention,
    portable="plait.softmax.portable.attention",
    hopper="plait.softmax.hopper.attention",
    samples=samples.attentions_like,
    check_values=indices.check_attention,
)
_APPEND = Op(
    "append_kv",
    AppendCall,
    writes=("k_cache", "v_cache"),
    eager=eager.append,
    portable="plait.softmax.portable.append",
    check_values=indices.check_append,
)
_MERGE = Op(
    "merge_attention", MergeCall, writes=("out", "lse"), eager=eager.merge, portable="plait.softmax.portable.merge"
)


def batched(x: Tensor) -> Tensor:
    return x.unsqueeze(0) if x.dim() == 3 else x


def _new_lse(out: Tensor) -> tuple[Tensor, Tensor]:
    """An `lse` as callers get it, with tokens last, and the view of it that backends write."""
    *batch, tokens, heads, _ = out.shape
    lse = out.new_empty((*batch, heads, tokens), dtype=torch.float32)
    return lse, (lse if batch else lse.unsqueeze(0)).transpose(1, 2)


def _attend(
    dims: Dims,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    first_key: Tensor | None,
    page_table: Tensor | None,
    sinks: Tensor | None,
    qv: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    scalars: checks.Scalars,
    return_lse: bool,
    out: Tensor | None,
) -> Tensor | tuple[Tensor, Tensor]:
    """What `attention` and `paged_attention` share, once the queries and keys are checked."""
    dims.optional("seqused_q", seqused_q, "requests", INDICES)
    dims.optional("first_key", first_key, "requests", INDICES)
    checks.check_extras(dims, q, cu_seqlens_q is not None, sinks, qv, out)
    k_name = "k" if page_table is None else "k_cache"
    k_scale = checks.expand_scale(dims, "k_scale", k_scale, k_name, k)
    v_scale = checks.expand_scale(dims, "v_scale", v_scale, k_name, k)
    if out is None:
        out = q.new_empty((*q.shape[:-1], v.shape[-1]))
    lse, lse_view = _new_lse(out) if return_lse else (None, None)
    activations = batched(q), batched(k), batched(v), batched(out), lse_view
    ragged = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, first_key, page_table
    fields = *activations, *ragged, sinks, None if qv is None else batched(qv), k_scale, v_scale, *scalars
    _ATTENTION(AttentionCall(*fields))
    return out if lse is None else (out, lse)


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[AttentionOptions]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[AttentionOptions]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[AttentionOptions]
) -> Tensor | tuple[Tensor, Tensor]: ...
@shortcut
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    first_key: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    chunk: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    qv: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention over dense or packed keys. Returns `out`, or `(out, lse)`; writes nothing else.

    q is [batch, tokens, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q`. k and v are dense or packed in the
    same way, by `cu_seqlens_k` alone; their head count divides q's, and v's head size is its own. All three share
    bf16, fp16 or fp32. `out` has q's layout, and q's dtype or fp32. `lse` is fp32, [batch, heads, tokens] or
    [heads, tokens], in natural logs.

    A request uses its first `seqused_q` queries, and its keys from `first_key` up to `seqused_k`; each is
    [requests]. Masks align bottom-right: of Lq queries on Lk used keys, query i is at position p = i + Lk - Lq.
    `window=(left, right)` keeps keys p - left to p + right, with None for an open side; `causal` sets right to 0;
    `chunk` keeps keys j with j // chunk == p // chunk. `scale` defaults to dim ** -0.5, `softcap` squashes scaled
    scores by tanh, and `sinks` [heads] is a logit with no value. `num_splits` overrides how many ways the keys
    are split across the GPU.

    `qv`, shaped like `out`, makes the score scale * (q.k + qv.v), and the default scale (dim + value_dim) ** -0.5.
    Beside 16-bit queries, k and v may both be float8_e4m3fn. They then stand for k * `k_scale` and v * `v_scale`,
    each an optional fp32 tensor of shape [], [1], [kv_heads] or [requests, kv_heads].

    A query that sees no key gives 0, with an `lse` of -inf (or its sink). Rows of no request give 0 and -inf.
    """
    dims = Dims("attention")
    checks.check_queries(dims, q, cu_seqlens_q)
    checks.check_keys(dims, k, v, "cu_seqlens_k", cu_seqlens_k, checks.key_dtypes(q.dtype))
    checks.check_heads(dims, "k")
    dims.optional("seqused_k", seqused_k, "requests", INDICES)
    return _attend(
        dims,
        q,
        k,
        v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        first_key=first_key,
        page_table=None,
        sinks=sinks,
        qv=qv,
        k_scale=k_scale,
        v_scale=v_scale,
        scalars=checks.scalars(dims, scale, softcap, causal, window, chunk, num_splits, qv is not None),
        return_lse=return_lse,
        out=out,
    )


@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[PagedOptions],
) -> Tensor: ...
@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[PagedOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    *,
    return_lse: bool,
    **options: Unpack[PagedOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...
@shortcut
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    seqused_q: Tensor | None = None,
    first_key: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    chunk: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    qv: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` over a paged cache, for prefill and decode alike.

    The caches are [pages, page_size, kv_heads, dim], with any page size. Key j of request b is
    `k_cache[page_table[b, j // page_size], j % page_size]`, and `cache_seqlens` [requests] counts each request's
    keys, those of the queries included. Table entries and cache rows that no query of the request sees are never
    read.
    """
    dims = Dims("paged_attention")
    checks.check_queries(dims, q, cu_seqlens_q)
    checks.check_cache(dims, k_cache, v_cache, page_table, cache_seqlens, q.dtype)
    checks.check_heads(dims, "k_cache")
    return _attend(
        dims,
        q,
        k_cache,
        v_cache,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=None,
        seqused_q=seqused_q,
        seqused_k=cache_seqlens,
        first_key=first_key,
        page_table=page_table,
        sinks=sinks,
        qv=qv,
        k_scale=k_scale,
        v_scale=v_scale,
        scalars=checks.scalars(dims, scale, softcap, causal, window, chunk, num_splits, qv is not None),
        return_lse=return_lse,
        out=out,
    )


@shortcut
def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Writes each request's new keys and values into its pages, after the `cache_seqlens` keys that it has.

    k and v are [batch, tokens, kv_heads, dim], or [tokens, kv_heads, dim] with `cu_seqlens`, in the caches' dtype.
    `cache_seqlens` is not advanced. Caches of float8_e4m3fn also take 16-bit k and v, which are divided by `k_scale`
    and `v_scale` (as in `attention`), saturated at 448 and rounded to nearest.
    """
    dims = Dims("append_kv")
    checks.check_keys(dims, k, v, "cu_seqlens", cu_seqlens)
    checks.check_cache(dims, k_cache, v_cache, page_table, cache_seqlens, k.dtype)
    if k.dtype == E4M3 and (k_scale is not None or v_scale is not None):
        dims.fail("k and v are already FP8, so they are copied and take no scale", "drop k_scale and v_scale")
    k_scale = checks.expand_scale(dims, "k_scale", k_scale, "k_cache", k_cache)
    v_scale = checks.expand_scale(dims, "v_scale", v_scale, "k_cache", k_cache)
    cache = k_cache, v_cache, page_table, cache_seqlens
    _APPEND(AppendCall(batched(k), batched(v), *cache, cu_seqlens, k_scale, v_scale))


@shortcut
def merge_attention(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor, *, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Merges attention over disjoint sets of keys, and returns `(out, lse)`.

    The parts are laid out as `attention` returns them, in a sequence or stacked on a new first axis. A part whose
    `lse` is -inf or +inf is empty, whatever its output holds. `out` may have any float dtype, and defaults to the
    parts'.
    """
    dims = Dims("merge_attention")
    outs, lses = checks.stack_parts(dims, outs, lses)
    packed = outs.dim() == 4
    if out is None:
        out = outs.new_empty(outs.shape[1:])
    else:
        dims.check("out", out, checks.part_axes(packed)[0], fix="give it the shape of one part")
    lse, lse_view = _new_lse(out)
    if packed:
        outs, lses = outs.unsqueeze(1), lses.unsqueeze(1)
    _MERGE(MergeCall(outs, lses.transpose(2, 3), batched(out), lse_view))
    return out, lse
