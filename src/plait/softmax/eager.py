"""The `torch` backend of the softmax ops. Arithmetic is fp32, and attention holds one block of scores at a time."""

import math

import torch
from torch import Tensor

from plait.softmax.calls import AppendCall, AttentionCall, MergeCall
from plait.softmax.indices import key_ranges, read_appends, read_requests, seen_keys
from plait.softmax.options import E4M3_MAX

QUERY_BLOCK = 128
KEY_BLOCK = 1024

_LOWEST = torch.finfo(torch.float32).min  # stands in for a peak of -inf, which would give exp(-inf + inf)


def _load_keys(call: AttentionCall, x: Tensor, scale: Tensor | None, request: int, keys: Tensor) -> Tensor:
    """Some of a request's keys or values, as fp32 [kv_heads, keys, dim]."""
    if call.page_table is None:
        stored = x[request if call.cu_seqlens_k is None else 0, keys]
    else:
        stored = x[call.page_table[request, keys // x.shape[1]], keys % x.shape[1]]
    loaded = stored.float().transpose(0, 1)
    return loaded if scale is None else loaded * scale[request, :, None, None]


def _attend_block(call: AttentionCall, q: Tensor, request: int, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Online softmax of the queries q [tokens, heads, dim], with any qv after each. Returns their `out` and `lse`."""
    tokens, heads, dim = q.shape
    kv_heads, value_dim = call.v.shape[2:]
    seen = seen_keys(starts, ends)
    starts, ends = starts.to(q.device)[:, None], ends.to(q.device)[:, None]
    # The heads that share keys become rows of one matrix, so that keys are never repeated.
    q = q.float().transpose(0, 1).reshape(kv_heads, -1, dim)

    # The sink is the first logit. Without one it is -inf, and its weight of 1 is rescaled to 0.
    peak = q.new_full((heads, tokens, 1), -math.inf)
    if call.sinks is not None:
        peak.copy_(call.sinks[:, None, None])
    total, mixed = torch.ones_like(peak), q.new_zeros(heads, tokens, value_dim)
    for first in seen[::KEY_BLOCK]:
        keys = torch.arange(first, min(first + KEY_BLOCK, seen.stop), device=q.device)
        k = _load_keys(call, call.k, call.k_scale, request, keys)
        v = _load_keys(call, call.v, call.v_scale, request, keys)
        if call.qv is not None:
            k = torch.cat([k, v], -1)
        hidden = (keys < starts) | (keys >= ends)
        scores = (q @ k.mT).view(heads, tokens, -1).mul_(call.scale)
        if call.softcap:
            scores.div_(call.softcap).tanh_().mul_(call.softcap)
        scores.masked_fill_(hidden, -math.inf)
        v.masked_fill_(hidden.all(0)[:, None], 0)  # a weight of 0 does not clear NaN

        new_peak = peak.maximum(scores.amax(-1, keepdim=True)).clamp_(min=_LOWEST)
        rescale, weights = (peak - new_peak).exp_(), scores.sub_(new_peak).exp_()
        total = total * rescale + weights.sum(-1, keepdim=True)
        mixed = mixed * rescale + (weights.view(kv_heads, -1, len(keys)) @ v).view_as(mixed)
        peak = new_peak
    # The peak's own weight is 1, so only a row with no logits has a smaller total.
    return (mixed / total.clamp(min=1)).transpose(0, 1), (peak + total.log()).squeeze(-1).T


def attention(call: AttentionCall) -> None:
    call.out.zero_()
    if call.lse is not None:
        call.lse.fill_(-math.inf)
    for number, request in enumerate(read_requests(call)):
        row, start, end = request.queries
        starts, ends = key_ranges(call, request)
        for first in range(0, end - start, QUERY_BLOCK):
            block = slice(first, first + QUERY_BLOCK)
            q = call.q[row, start:end][block]
            if call.qv is not None:
                q = torch.cat([q, call.qv[row, start:end][block]], -1)
            out, lse = _attend_block(call, q, number, starts[block], ends[block])
            call.out[row, start:end][block] = out
            if call.lse is not None:
                call.lse[row, start:end][block] = lse


def _as_stored(x: Tensor, scale: Tensor | None, request: int, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    x = x.float() if scale is None else x.float() / scale[request, :, None]
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(dtype)  # a conversion may turn what is too large into NaN


def append(call: AppendCall) -> None:
    page_size, dtype = call.k_cache.shape[1], call.k_cache.dtype
    for request, ((row, start, end), cells) in enumerate(read_appends(call)):
        pages, offsets = cells // page_size, cells % page_size
        call.k_cache[pages, offsets] = _as_stored(call.k[row, start:end], call.k_scale, request, dtype)
        call.v_cache[pages, offsets] = _as_stored(call.v[row, start:end], call.v_scale, request, dtype)


def merge(call: MergeCall) -> None:
    empty = call.lses.isinf()
    lses = call.lses.masked_fill(empty, -math.inf)
    peak = lses.amax(0).clamp_(min=_LOWEST)
    weights = (lses - peak).exp_()
    total = weights.sum(0)
    mixed = (call.outs * weights[..., None]).masked_fill_(empty[..., None], 0).sum(0)
    call.out.copy_(mixed / total.clamp(min=1)[..., None])
    if call.lse is not None:
        call.lse.copy_(peak + total.log())
