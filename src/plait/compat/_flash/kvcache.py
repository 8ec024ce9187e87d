"""`flash_attn_with_kvcache`: rotates and appends any new tokens, and then attends to the cache."""

from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from plait.compat._errors import on_behalf_of
from plait.compat._flash import fp8, tables
from plait.compat._flash.dialects import Dialect
from plait.compat._flash.options import Options, Translated, translate
from plait.compat._flash.preflight import check_paged_attention
from plait.core.checks import INDICES, Dims, fail
from plait.core.shortcut import shortcut
from plait.softmax.ops import append_kv, attention, paged_attention
from plait.softmax.options import PagedOptions
from plait.softmax.rotary import Rotary, rotate

_FUNCTION = "flash_attn_with_kvcache"
_NAMES = {
    "seqused_k": "cache_seqlens",
    "first_key": "cache_leftpad",
    "cu_seqlens": "cu_seqlens_k_new",
    "cu_seqlens_k": "cu_seqlens_k_new",
    "cos": "rotary_cos",
    "sin": "rotary_sin",
}


class NewTokens(NamedTuple):
    """The arguments that only an append reads, as the caller spelled them."""

    k: Tensor | None
    v: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_interleaved: bool
    cu_seqlens_k_new: Tensor | None = None
    rotary_seqlens: Tensor | None = None


class _Append(NamedTuple):
    k: Tensor
    v: Tensor
    stored: Tensor  # each request's keys before the append
    cu_seqlens: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    rotary: Rotary | None


def attend_to_cache(
    dialect: Dialect,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    new: NewTokens,
    options: Options,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    page_table: Tensor | None,
    cu_seqlens_q: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns `(out, lse)`, or `(out, None)`."""
    with on_behalf_of(_FUNCTION, _names(dialect, new, cache_batch_idx, page_table), dialect.error):
        call = translate(
            _FUNCTION, dialect, q, k_cache, v_cache, options, cu_seqlens_q=cu_seqlens_q, packed_k=False, cached=True
        )
        q, keywords, return_lse = call.x.q, call.keywords, options.return_lse
        keywords["first_key"] = cache_leftpad
        appends = _is_append(new, cache_seqlens)
        if cache_batch_idx is not None:
            page_table = tables.picked_rows(_FUNCTION, page_table, cache_batch_idx)
        elif page_table is None:
            rows, requests = k_cache.shape[0], tables.count_requests(_FUNCTION, q, cu_seqlens_q)
            if rows < requests or (rows > requests and not dialect.spare_rows):
                problem = f"k_cache has {rows} rows, but there are {requests} requests"
                fail(_FUNCTION, problem, "pass cache_batch_idx to pick their rows, or a page table")
            if appends:
                page_table = torch.arange(requests, dtype=torch.int32, device=k_cache.device).unsqueeze(1)
            elif rows > requests:
                k_cache, v_cache = k_cache[:requests], v_cache[:requests]

        if page_table is None:
            used = tables.repeated(cache_seqlens, k_cache) if isinstance(cache_seqlens, int) else cache_seqlens
            result = attention(q, k_cache, v_cache, seqused_k=used, return_lse=return_lse, **keywords)
            return call.returned(result, options.out)
        lengths = tables.key_counts(_FUNCTION, cache_seqlens, page_table, k_cache)
        if new.k is None or new.v is None:
            result = paged_attention(q, k_cache, v_cache, page_table, lengths, return_lse=return_lse, **keywords)
        else:
            append, grown = _plan_append(new.k, new.v, new, lengths, call, options), _grown(lengths, new.k, new)
            result = _append_and_attend(append, q, k_cache, v_cache, page_table, grown, return_lse, **keywords)
        return call.returned(result, options.out)


def _names(
    dialect: Dialect, new: NewTokens, cache_batch_idx: Tensor | None, page_table: Tensor | None
) -> dict[str, str]:
    names = {**_NAMES, **dialect.names, "starts": "cache_seqlens" if new.rotary_seqlens is None else "rotary_seqlens"}
    if page_table is None:
        names["page_table"] = "a row of the cache" if cache_batch_idx is None else "cache_batch_idx"
    elif cache_batch_idx is not None:
        names["page_table"] = names.get("page_table", "page_table") + "[cache_batch_idx]"
    return names


def _is_append(new: NewTokens, cache_seqlens: int | Tensor | None) -> bool:
    appends = new.k is not None or new.v is not None
    if appends and (new.k is None or new.v is None or cache_seqlens is None):
        fail(_FUNCTION, "appending needs k, v and cache_seqlens", "pass all three, or neither k nor v")
    if (new.rotary_cos is None) != (new.rotary_sin is None):
        fail(_FUNCTION, "got only one of rotary_cos and rotary_sin", "pass both, or neither")
    if new.rotary_cos is not None and not appends:
        fail(
            _FUNCTION, "rotary_cos and rotary_sin need new k and v to append", "pass them, or rotate q before the call"
        )
    return appends


def _plan_append(k: Tensor, v: Tensor, new: NewTokens, stored: Tensor, call: Translated, options: Options) -> _Append:
    _, k_descale, v_descale = (None, None, None) if fp8.is_fp8(k) else options.descales  # FP8 is already scaled
    rotary = None
    if new.rotary_cos is not None and new.rotary_sin is not None:
        masked = options.causal or call.keywords["window"] != (None, None) or call.keywords["chunk"] is not None
        starts = stored if new.rotary_seqlens is None else new.rotary_seqlens
        rotary = Rotary(
            fp8.widened(new.rotary_cos), fp8.widened(new.rotary_sin), starts, new.rotary_interleaved, masked
        )
        if fp8.is_fp8(k) and fp8.is_fp8(v) and fp8.is_fp8(call.x.k):  # the append rounds them back
            k, v = fp8.widened(k), fp8.widened(v)
    return _Append(k, v, stored, new.cu_seqlens_k_new, k_descale, v_descale, rotary)


def _grown(stored: Tensor, k: Tensor, new: NewTokens) -> Tensor:
    """Each request's keys after the append."""
    dims = Dims(_FUNCTION)
    dims.check("cache_seqlens", stored, "requests", INDICES, "pass one length for each request, not totals")
    if new.cu_seqlens_k_new is None:
        return stored + (k.shape[1] if dims.rank("k", k) == 4 else 0)  # the append refuses any other rank
    dims.boundaries("cu_seqlens_k_new", new.cu_seqlens_k_new)
    return stored + new.cu_seqlens_k_new.diff()


@shortcut
def _append_and_attend(
    new: _Append,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    grown: Tensor,
    return_lse: bool,
    **keywords: Unpack[PagedOptions],
) -> Tensor | tuple[Tensor, Tensor]:
    check_paged_attention(q, k_cache, v_cache, page_table, grown, keywords)
    k, cu_seqlens = new.k, new.cu_seqlens
    if new.rotary is not None:
        q, k = rotate(q, k, new.rotary, cu_seqlens_q=keywords["cu_seqlens_q"], cu_seqlens_k=cu_seqlens)
    cache = k_cache, v_cache, page_table
    append_kv(k, new.v, *cache, new.stored, cu_seqlens=cu_seqlens, k_scale=new.k_scale, v_scale=new.v_scale)
    return paged_attention(q, *cache, grown, return_lse=return_lse, **keywords)
