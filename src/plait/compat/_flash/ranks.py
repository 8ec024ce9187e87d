"""The rank rules: rank 5 is the usual layout with its head axis split for GQA."""

from typing import NamedTuple

from torch import Tensor

from plait.compat._errors import fail_as
from plait.core.checks import Dims


class Activations(NamedTuple):
    """The tensors of a call in their usual ranks. `grouped` is the shape of a rank-5 q, less its last axis."""

    q: Tensor
    k: Tensor
    v: Tensor
    qv: Tensor | None
    out: Tensor | None
    grouped: tuple[int, ...] | None

    def like_q(self, out: Tensor) -> Tensor:
        return out if self.grouped is None else out.view(*self.grouped, out.shape[-1])


def usual_ranks(
    function: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    out: Tensor | None,
    *,
    packed_q: bool,
    packed_k: bool,
    cached: bool,
) -> Activations:
    """Applies the rank rules. Rank 5 is [batch, tokens, kv_heads, group, dim]: the head axis split for GQA."""
    dims = Dims(function)
    for name, x, packed in (("q", q, packed_q), ("k", k, packed_k), ("v", v, packed_k)):
        rank = dims.rank(name, x)
        if cached and name != "q":
            if rank != 4:
                problem = f"a cache expects {name} rank 4, got rank {rank}"
                fail_as(RuntimeError, function, problem, "pass it as [pages, page_size, kv_heads, dim]")
        elif rank == 5:
            _check_grouped(function, name, x, packed)
        elif rank != 4 - packed:
            _fail_rank(function, name, x, packed)
    if q.dim() < 5 and k.dim() < 5 and v.dim() < 5:
        return Activations(q, k, v, qv, out, None)
    k, v = (_ungroup(x, packed_k) if x.dim() == 5 else x for x in (k, v))
    if q.dim() < 5:
        return Activations(q, k, v, qv, out, None)
    if q.shape[2] != k.shape[-2]:
        problem = f"q of shape {list(q.shape)} has {q.shape[2]} KV heads on axis 2, but k has {k.shape[-2]}"
        fail_as(RuntimeError, function, problem, "rank 5 is [batch, tokens, kv_heads, group, dim]")
    if qv is not None and dims.rank("qv", qv) == 5 and qv.shape[:4] == q.shape[:4]:
        qv = _ungroup(qv, packed_q)
    if out is not None and dims.rank("out", out) == 5:
        # Otherwise merging its head axes would copy it, and the result would be lost.
        mergeable = 1 in out.shape[2:4] or out.stride(2) == out.shape[3] * out.stride(3)
        if out.shape[:4] != q.shape[:4] or not mergeable:
            problem = f"out has shape {list(out.shape)} and strides {out.stride()}, but must be dense in q's order"
            fail_as(RuntimeError, function, problem, f"allocate it as {[*q.shape[:4], v.shape[-1]]}")
        out = _ungroup(out, packed_q)
    return Activations(_ungroup(q, packed_q), k, v, qv, out, tuple(q.shape[:4]))


def _ungroup(x: Tensor, packed: bool) -> Tensor:
    return x[0].flatten(1, 2) if packed else x.flatten(2, 3)


def _check_grouped(function: str, name: str, x: Tensor, packed: bool) -> None:
    if (packed and x.shape[0] != 1) or (name != "q" and x.shape[3] != 1):
        axes = f"{'1' if packed else 'batch'}, tokens, kv_heads, {'group' if name == 'q' else '1'}, dim"
        problem = f"{name} has shape {list(x.shape)}, but at rank 5 it must be [{axes}]"
        fail_as(RuntimeError, function, problem, "rank 5 only splits the head axis, so permute it to that order")


def _fail_rank(function: str, name: str, x: Tensor, packed: bool) -> None:
    rank, boundaries = x.dim(), "cu_seqlens_q" if name == "q" else "cu_seqlens_k"
    if packed:
        expected = f"varlen expects {name} rank 3 or 5"
        fix = "pass it as [tokens, heads, dim]"
        if rank == 4:
            fix = f"pass {name}.flatten(0, 1), or None for {boundaries}"
    else:
        expected = f"non-varlen expects {name} rank 4 or 5"
        fix = "pass it as [batch, tokens, heads, dim]"
        if rank == 3:
            fix = f"pass {name}[None] for one sequence, or {boundaries} to a varlen function for several"
    fail_as(RuntimeError, function, f"hd{x.shape[-1] if rank else 0} forward {expected}, got rank {rank}", fix)
