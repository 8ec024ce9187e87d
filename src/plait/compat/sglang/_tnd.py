"""Packed attention in the [T, N, D] layout of SGLang's Ascend backend, on any device."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NoReturn

import torch
from torch import Tensor

from plait.compat._errors import fail_as, on_behalf_of
from plait.core.checks import INDICES, Dims, fail
from plait.core.errors import InputError
from plait.softmax.ops import attention

_FUNCTION = "fused_infer_attention_varlen"

Spans = Sequence[tuple[int, int]]


def fused_infer_attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    cu_seqlens_q_host: Sequence[int] | None = None,
    cu_seqlens_k_host: Sequence[int] | None = None,
    softmax_scale: float | None = None,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Unmasked attention over packed [tokens, heads, dim]. Returns `out`, or `(out, lse)` with fp32 [heads, tokens].

    Boundaries must end at the last token. They are read back from the device unless a host copy is given, which is
    trusted in their place. A query with no keys gives 0 and -inf. NPU tensors go to the vendor's op.
    """
    _check_activations(q, k, v)
    bounds_q = _read_boundaries("cu_seqlens_q", cu_seqlens_q, cu_seqlens_q_host, q.shape[0])
    bounds_k = _read_boundaries("cu_seqlens_k", cu_seqlens_k, cu_seqlens_k_host, k.shape[0])
    if len(bounds_q) != len(bounds_k):
        counts = f"{len(bounds_q) - 1} and {len(bounds_k) - 1} sequences"
        problem = f"cu_seqlens_q and cu_seqlens_k must cover the same batch, got {counts}"
        fail(_FUNCTION, problem, "repeat a boundary for a sequence that is empty on one side")
    if q.device.type == "npu":
        out, lse = _attend_on_npu(q, k, v, bounds_q, bounds_k, softmax_scale, return_softmax_lse)
    else:
        with on_behalf_of(_FUNCTION, {"scale": "softmax_scale"}):
            result = attention(
                q,
                k,
                v,
                cu_seqlens_q=_on_device(cu_seqlens_q, cu_seqlens_q_host, q.device),
                cu_seqlens_k=_on_device(cu_seqlens_k, cu_seqlens_k_host, q.device),
                scale=softmax_scale,
                return_lse=return_softmax_lse,
            )
        out, lse = result if isinstance(result, tuple) else (result, None)
    return out if lse is None else (out, lse.contiguous())


def _check_activations(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if Dims(_FUNCTION).rank(name, x) != 3:
            problem = f"{name} must be in [T, N, D] layout, got shape {list(x.shape)}"
            fail(_FUNCTION, problem, f"pack a batch with {name}.flatten(0, 1)")
    if not q.device == k.device == v.device:
        problem = f"q, k and v must be on the same NPU, GPU or CPU, got {q.device}, {k.device} and {v.device}"
        fail(_FUNCTION, problem, "move k and v to q's device")
    if not q.dtype == k.dtype == v.dtype:
        problem = f"q, k and v must have the same dtype, got {q.dtype}, {k.dtype} and {v.dtype}"
        fail(_FUNCTION, problem, "cast k and v to q's")
    if k.shape[:2] != v.shape[:2]:
        problem = f"expected matching K/V token and head counts, got {list(k.shape[:2])} and {list(v.shape[:2])}"
        fail(_FUNCTION, problem, "slice k and v alike")
    if q.shape[2] != k.shape[2]:
        problem = f"expected matching Q/K head dimensions, got {q.shape[2]} and {k.shape[2]}"
        fail(_FUNCTION, problem, "only v may have its own head size")


def _read_boundaries(name: str, cu_seqlens: Tensor | None, host: Sequence[int] | None, tokens: int) -> list[int]:
    def bad(problem: str, fix: str = "pass 0, then the running total of the lengths") -> NoReturn:
        # Callers match on the argument's name at the very start, so the function's comes last.
        raise InputError(f"{name} {problem}: {fix} (in {_FUNCTION})")

    if cu_seqlens is None:
        bad("is required", f"for one sequence, pass a tensor of [0, {tokens}]")
    if not isinstance(cu_seqlens, Tensor):
        bad(f"must be a 1D int32 or int64 tensor, got {type(cu_seqlens).__name__}", f"a list goes in {name}_host")
    if cu_seqlens.dim() != 1 or cu_seqlens.dtype not in INDICES:
        bad(f"must be a 1D int32 or int64 tensor, got {cu_seqlens.dtype} of shape {list(cu_seqlens.shape)}")
    if host is not None and len(host) != len(cu_seqlens):
        bad(f"and {name}_host must have the same length, got {len(cu_seqlens)} and {len(host)}", "refresh the copy")
    bounds = cu_seqlens.tolist() if host is None else [int(bound) for bound in host]
    if len(bounds) < 2 or bounds[0] != 0:
        bad(f"must start with 0 and hold a sequence or more, got {bounds[:2]} at its start")
    if bounds[-1] != tokens:
        bad(f"must end at the packed token count {tokens}, got {bounds[-1]}", "slice off any padding rows")
    for start, end in pairwise(bounds):
        if end < start:
            bad(f"must be non-decreasing, got {start} and then {end}")
    return bounds


def _on_device(cu_seqlens: Tensor, host: Sequence[int] | None, device: torch.device) -> Tensor:
    # An upload cannot be captured in a CUDA graph, whose replays should follow the tensor anyway.
    capturing = cu_seqlens.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
    if host is not None and not capturing:
        cu_seqlens = torch.tensor([int(bound) for bound in host], dtype=cu_seqlens.dtype, device="cpu")
    return cu_seqlens.to(device, non_blocking=device.type == "cuda")


def _attend_on_npu(
    q: Tensor, k: Tensor, v: Tensor, bounds_q: list[int], bounds_k: list[int], scale: float | None, return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """The vendor's op takes no empty sequence, so it gets only those with both queries and keys."""
    dims = Dims(_FUNCTION)
    dims.check("q", q, "queries heads dim")
    dims.check("k", k, "keys kv_heads dim")
    dims.check("v", v, "keys kv_heads value_dim")
    spans = zip(pairwise(bounds_q), pairwise(bounds_k), strict=True)
    kept = [(queries, keys) for queries, keys in spans if queries[0] < queries[1] and keys[0] < keys[1]]
    spans_q, spans_k = [queries for queries, _ in kept], [keys for _, keys in kept]
    tokens, heads, dim = q.shape
    if not kept:
        lse = q.new_full((heads, tokens), -torch.inf, dtype=torch.float32) if return_lse else None
        return q.new_zeros(tokens, heads, v.shape[2]), lse
    ends_q = _ends(spans_q)
    out, lse = torch.ops.npu.npu_fused_infer_attention_score(
        _gather(q, spans_q),
        _gather(k, spans_k),
        _gather(v, spans_k),
        num_heads=heads,
        num_key_value_heads=k.shape[1],
        scale=dim**-0.5 if scale is None else scale,
        input_layout="TND",
        actual_seq_lengths=ends_q,
        actual_seq_lengths_kv=_ends(spans_k),
        softmax_lse_flag=return_lse,
    )
    out = _scatter(out, spans_q, tokens, 0.0)
    if not return_lse:
        return out, None
    if lse.shape != (ends_q[-1], heads, 1):
        problem = f"the NPU op returned an LSE of shape {list(lse.shape)}, expected {[ends_q[-1], heads, 1]}"
        fail_as(RuntimeError, _FUNCTION, problem, "this torch_npu lays it out in a way that plait does not know")
    return out, _scatter(lse, spans_q, tokens, -torch.inf).squeeze(2).T


def _ends(spans: Spans) -> list[int]:
    return list(accumulate(end - start for start, end in spans))


def _gather(x: Tensor, spans: Spans) -> Tensor:
    if _ends(spans)[-1] != x.shape[0]:
        x = torch.cat([x[start:end] for start, end in spans])
    return x.contiguous()


def _scatter(rows: Tensor, spans: Spans, tokens: int, fill: float) -> Tensor:
    if rows.shape[0] == tokens:
        return rows
    whole = rows.new_full((tokens, *rows.shape[1:]), fill)
    for (start, end), part in zip(spans, rows.split([end - start for start, end in spans]), strict=True):
        whole[start:end] = part
    return whole
