"""The calls of plait's attention for each layout of the keys. Tensors are [batch, tokens, heads, dim]."""

from typing import Any

import torch
from torch import Tensor

from plait import attention, paged_attention
from plait.hosts.transformers import refusals
from plait.hosts.transformers.layouts import PAGE_SIZE, Layout, Picks, Runs, Span, Unread, read_layout, unpadded

Window = tuple[int | None, int | None]
Boundaries = tuple[Tensor, Tensor]


def _in_runs(q: Tensor, k: Tensor, v: Tensor, runs: Runs, left: int | None, **options: Any) -> Tensor:
    rows = torch.arange(len(q), device=q.device)[:, None]
    k, v = (x[rows, runs.key_order].reshape(-1, PAGE_SIZE, *x.shape[2:]) for x in (k, v))
    options.update(cu_seqlens_q=runs.cu_seqlens, first_key=runs.first_key)
    parts = [
        paged_attention(q.flatten(0, 1), k, v, runs.page_table, ends, window=window, **options)
        for ends, window in ((runs.causal_ends, (left, 0)), (runs.flat_ends, None))
        if ends is not None
    ]
    return sum(parts[1:], parts[0]).unflatten(0, q.shape[:2])  # each part is zero on the other's runs


def _keys_between_rows(x: Tensor) -> int | None:
    """How many times the step from one key to the next leads to the next row of the batch, if it ever does."""
    if len(x) == 1:
        return 0
    return x.stride(0) // x.stride(1) if x.stride(1) and not x.stride(0) % x.stride(1) else None


def _on_picks(
    q: Tensor, k: Tensor, v: Tensor, order: Tensor, counts: Tensor, scale: float | None, softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """Every key is a page of its own, in a view of the cache as it lies. Decode reads such pages at full speed."""
    batch, keys = order.shape
    between = _keys_between_rows(k)
    if between is None or between != _keys_between_rows(v):  # no cache is like that, but keys expanded from one are
        k, v, between = k.contiguous(), v.contiguous(), keys
    pages = (batch - 1) * between + keys
    k, v = (x.as_strided((pages, 1, *x.shape[2:]), (x.stride(1), *x.stride()[1:])) for x in (k, v))
    table = order if batch == 1 else order.add(torch.arange(batch, device=order.device)[:, None], alpha=between)
    return paged_attention(q, k, v, table, counts, scale=scale, softcap=softcap, sinks=sinks)


def _once_read(
    q: Tensor, k: Tensor, v: Tensor, real: Tensor | None, ends: Tensor, departures: Tensor | None, left: int | None,
    right: int | None, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, scale: float | None,
    softcap: float | None, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    boundaries = None if cu_seqlens_q is None or cu_seqlens_k is None else (cu_seqlens_q, cu_seqlens_k)
    if departures is not None:
        starts: Tensor | int = 0
        if cu_seqlens_q is not None:  # the rule may hide earlier sequences, as the boundaries do
            starts = cu_seqlens_q[:-1].repeat_interleave(cu_seqlens_q.diff()).view_as(departures) % q.shape[1]
        if (departures >= starts).any():
            refusals.refuse("this model's mask pattern, or a packed batch with only position_ids that restart")
    layout = unpadded(ends) if real is None else read_layout(real[:, : int(ends[0])], q.shape[1], left, right)
    if boundaries is not None and is_padded(layout):
        raise NotImplementedError(refusals.PACKED_WITH_PADDING)
    return attend_to(q, k, v, layout, (left, right), boundaries, scale=scale, softcap=softcap, sinks=sinks)


def _new_output(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:3], v.shape[3])


# Opaque to torch.compile: the one works on real strides, and the other on values.
_ON_PICKS = torch.library.custom_op("plait_transformers::on_picks", _on_picks, mutates_args=())
_ONCE_READ = torch.library.custom_op(
    "plait_transformers::once_read", _once_read, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
_ON_PICKS.register_fake(_new_output)
_ONCE_READ.register_fake(_new_output)


def is_padded(layout: Layout) -> bool:
    """As far as is known."""
    return isinstance(layout, (Picks, Runs)) or (isinstance(layout, Span) and layout.padded)


def attend_to(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    window: Window,
    boundaries: Boundaries | None,
    **options: Any,
) -> Tensor:
    """`options` are `scale`, `softcap` and `sinks`. The result is contiguous, since some models go on to view it."""
    scoring = options["scale"], options["softcap"], options["sinks"]
    if isinstance(layout, Unread):
        return _ONCE_READ(q, k, v, *layout, *window, *(boundaries or (None, None)), *scoring)
    if isinstance(layout, Picks):
        return (_ON_PICKS if torch.compiler.is_compiling() else _on_picks)(q, k, v, *layout, *scoring)
    if isinstance(layout, Runs):
        return _in_runs(q, k, v, layout, window[0], **options)
    if boundaries is not None:
        options.update(cu_seqlens_q=boundaries[0], cu_seqlens_k=boundaries[1])
        out = attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), window=window, **options)
        return out.unflatten(0, q.shape[:2])
    if layout is not None:
        options.update(first_key=layout.first_key, seqused_k=layout.ends)
    return attention(q, k, v, window=window, **options)
