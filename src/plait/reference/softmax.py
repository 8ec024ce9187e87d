"""Softmax attention in float64, with each request's whole score matrix. Arguments are as in `plait`, unchecked."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Window = tuple[int | None, int | None]
Load = Callable[[int, Tensor], tuple[Tensor, Tensor]]  # a request and key numbers -> those keys and values


def _requests(x: Tensor, cu_seqlens: Tensor | None) -> list[Tensor]:
    """A view of each request's tokens."""
    if cu_seqlens is None:
        return list(x)
    return [x[int(cu_seqlens[b]) : int(cu_seqlens[b + 1])] for b in range(len(cu_seqlens) - 1)]


def _mask(queries: int, keys: int, causal: bool, window: Window | None, chunk: int | None, like: Tensor) -> Tensor:
    """Whether query i sees key j."""
    p = torch.arange(queries, device=like.device)[:, None] + keys - queries
    j = torch.arange(keys, device=like.device)
    left, right = window or (None, None)
    if causal:
        right = 0
    keep = torch.ones(queries, keys, dtype=torch.bool, device=like.device)
    if left is not None:
        keep &= p - j <= left
    if right is not None:
        keep &= j - p <= right
    if chunk is not None:
        keep &= j // chunk == p // chunk
    return keep


def _factor(scale: Tensor | None, b: int) -> Tensor | float:
    """Request b's scales, shaped to multiply [kv_heads, dim]."""
    return 1.0 if scale is None else (scale[b] if scale.dim() == 2 else scale).double().reshape(-1, 1)


def _attend(
    q: Tensor,
    load: Load,
    key_counts: list[int],
    value_dim: int,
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
    return_lse: bool = False,
) -> Any:
    heads, dim = q.shape[-2:]
    if scale is None:
        scale = (dim if qv is None else dim + value_dim) ** -0.5
    qvs = None if qv is None else _requests(qv, cu_seqlens_q)
    out = q.new_zeros((*q.shape[:-1], value_dim), dtype=torch.float64)
    lse = out.new_full(q.shape[:-1], -math.inf)
    requests = zip(*(_requests(x, cu_seqlens_q) for x in (q, out, lse)), strict=True)
    for b, (q_b, out_b, lse_b) in enumerate(requests):
        queries = len(q_b) if seqused_q is None else int(seqused_q[b])
        first = 0 if first_key is None else int(first_key[b])
        keep = _mask(queries, key_counts[b] - first, causal, window, chunk, q)
        seen = keep.any(0).nonzero()[:, 0]  # the other keys may be NaN, or have no page
        k, v = load(b, first + seen)
        k, v = k.double() * _factor(k_scale, b), v.double() * _factor(v_scale, b)
        keep = keep[:, seen]
        for h in range(heads):
            kv_head = h // (heads // k.shape[1])
            s = scale * q_b[:queries, h].double() @ k[:, kv_head].T
            if qvs is not None:
                s += scale * qvs[b][:queries, h].double() @ v[:, kv_head].T
            if softcap:
                s = softcap * torch.tanh(s / softcap)
            log_z = s.where(keep, -math.inf).logsumexp(1)
            if sinks is not None:
                log_z = torch.logaddexp(log_z, sinks[h].double())
            out_b[:queries, h] = torch.exp(s - log_z[:, None]).where(keep, 0) @ v[:, kv_head]
            lse_b[:queries, h] = log_z
    return (out, lse.mT.contiguous()) if return_lse else out


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    **options: Any,
) -> Any:
    """`plait.attention`, with all its keywords but `out` and `num_splits`."""
    ks, vs = _requests(k, cu_seqlens_k), _requests(v, cu_seqlens_k)
    key_counts = [len(k_b) for k_b in ks] if seqused_k is None else seqused_k.tolist()
    return _attend(q, lambda b, j: (ks[b][j], vs[b][j]), key_counts, v.shape[-1], **options)


def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, cache_seqlens: Tensor, **options: Any
) -> Any:
    """`plait.paged_attention`, with all its keywords but `out` and `num_splits`."""
    page_size = k_cache.shape[1]

    def load(b: int, j: Tensor) -> tuple[Tensor, Tensor]:
        cell = page_table[b, j // page_size], j % page_size
        return k_cache[cell], v_cache[cell]

    return _attend(q, load, cache_seqlens.tolist(), v_cache.shape[-1], **options)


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
    """`plait.append_kv`."""
    page_size = k_cache.shape[1]
    for new, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        for b, tokens in enumerate(_requests(new, cu_seqlens)):
            if cache.dtype == torch.float8_e4m3fn and new.dtype != cache.dtype:
                tokens = (tokens.double() / _factor(scale, b)).clamp(-448, 448).to(cache.dtype)
            pages = page_table[b].tolist()
            for j, token in enumerate(tokens, start=int(cache_seqlens[b])):
                cache[pages[j // page_size], j % page_size] = token


def merge_attention(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """`plait.merge_attention`."""
    logs = torch.stack([lse.double().where(~lse.isinf(), -math.inf) for lse in lses])
    lse = logs.logsumexp(0)
    terms = [
        (torch.exp(log - lse).mT[..., None] * part.double()).where(~log.isinf().mT[..., None], 0)
        for part, log in zip(outs, logs, strict=True)
    ]
    return torch.stack(terms).sum(0), lse
