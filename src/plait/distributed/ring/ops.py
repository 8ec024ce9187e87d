"""`ring_attention`."""

from typing import Any, Literal, TypedDict, cast, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup
from typing_extensions import Unpack

from plait.core.checks import Dims
from plait.core.op import refuse_overlaps
from plait.distributed.agreement import agreement
from plait.distributed.calls import RingCall
from plait.distributed.opaque import Opaque
from plait.distributed.ring.accumulator import Accumulator
from plait.distributed.ring.plan import plan_ring
from plait.distributed.ring.relay import relay
from plait.distributed.ring.runs import Mask
from plait.distributed.sharding import Sharding, check_shard, group_of, infer_sharding, op_fields
from plait.softmax import checks
from plait.softmax.ops import batched
from plait.softmax.options import FAR, Window

_FUNCTION = "ring_attention"


class _Options(TypedDict, total=False):
    """The keywords that do not change the return type."""

    group: ProcessGroup | None
    sharding: Sharding | None
    causal: bool
    window: Window | None
    chunk: int | None
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    qv: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    out: Tensor | None


def _check_activations(dims: Dims, q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, out: Tensor | None) -> None:
    rows = "tokens" if dims.rank("q", q) <= 3 else "batch tokens"
    dims.check("q", q, f"{rows} heads dim", fix="pass it as [batch, tokens, heads, dim], or packed with a sharding")
    fix = "pass the keys and values of this rank's own tokens, laid out as q is"
    checks.check_fp8(dims, "k", k, checks.key_dtypes(q.dtype))
    dims.check("k", k, f"{rows} kv_heads dim", checks.key_dtypes(q.dtype), fix)
    dims.check("v", v, f"{rows} kv_heads value_dim", (k.dtype,), fix)
    checks.check_heads(dims, "k")
    axes, fix = f"{rows} heads value_dim", "give it q's layout and v's head size"
    dims.optional("qv", qv, axes, (q.dtype,), fix)
    dims.optional("out", out, axes, tuple(dict.fromkeys([q.dtype, torch.float32])), fix)
    refuse_overlaps(_FUNCTION, {"out": out, "q": q, "k": k, "v": v, "qv": qv}, ["out"])


def _check_scale(dims: Dims, name: str, scale: Tensor | None, k: Tensor) -> None:
    if isinstance(scale, Tensor) and scale.dim() > 1:
        dims.fail(
            f"{name} has shape {list(scale.shape)}, but must be [], [1] or [kv_heads]",
            "quantise all sequences with the same scales",
        )
    dims.bind("requests", 1, name)
    checks.expand_scale(dims, name, scale, "k", k)


@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[_Options]
) -> Tensor: ...
@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[_Options]
) -> Tensor | tuple[Tensor, Tensor]: ...
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: ProcessGroup | None = None,
    sharding: Sharding | None = None,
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
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """This rank's part of `plait.attention` over a batch whose tokens are shared out. All ranks must call it.

    q, k and v hold this rank's tokens, dense [batch, tokens, heads, dim] or packed [tokens, heads, dim]. `sharding`
    says which those are. Without it they must be dense, and the ranks' shards, of any sizes, lie end to end; the ranks
    then exchange those sizes, and the host waits for them. `group` defaults to the sharding's, or else to all ranks.

    The other options are those of `plait.attention`, with masks over the whole sequences, and must be the same on all
    ranks. `k_scale` and `v_scale` are [], [1] or [kv_heads]. Returns `out`, or `(out, lse)`, for this rank's queries,
    and writes nothing else. Partial results are merged in fp32 and rounded once.
    """
    if is_dynamo_compiling():
        out = q.new_empty((*q.shape[:-1], v.shape[-1])) if out is None else out
        *batch, tokens, heads, _ = q.shape
        lse = q.new_empty((*batch, heads, tokens), dtype=torch.float32) if return_lse else None
        left, right = (None, None) if window is None else window
        fields = q, k, v, out, lse, sinks, qv, k_scale, v_scale, bool(causal), left, right, chunk, scale, softcap
        _OP(RingCall(*fields, *op_fields(group, sharding)))
        return out if lse is None else (out, lse)
    group = group_of(_FUNCTION, group, sharding)
    with agreement(_FUNCTION, group, q) as facts:
        dims = Dims(_FUNCTION)
        _check_activations(dims, q, k, v, qv, out)
        check_shard(_FUNCTION, "q", q, q.dim() == 3, group, sharding)
        dims.optional("sinks", sinks, "heads", fix="pass one logit for each query head")
        _check_scale(dims, "k_scale", k_scale, k)
        _check_scale(dims, "v_scale", v_scale, k)
        unsigned = tuple(window) if isinstance(window, tuple) else window  # so that negative sides are refused
        scalars = checks.scalars(dims, scale, softcap, causal, cast(Window, unsigned), chunk, None, qv is not None)
        scale, softcap, left, right, chunk, _ = scalars
        options = {"scale": scale, "softcap": softcap, "k_scale": k_scale, "v_scale": v_scale}
        facts.update({"sharding": sharding, "batch": len(batched(q)), "the dtype of q": q.dtype})
        facts.update({axis: dims[axis] for axis in ("heads", "kv_heads", "dim", "value_dim")})
        facts.update({"the dtype of k": k.dtype, "causal": right == 0, "window": (left, right), "chunk": chunk or None})
        facts.update({"whether qv is given": qv is not None, "sinks": sinks, **options})

    if sharding is None:
        sharding = infer_sharding(_FUNCTION, q, group)
    mask = Mask(FAR if left is None else left, FAR if right is None else right, chunk)
    plan = plan_ring(sharding, mask, len(batched(q)) == 1, q.device)
    if out is None:
        out = q.new_empty((*q.shape[:-1], v.shape[-1]))
    launches = [launch for step in plan.steps for launch in step.launches]
    accumulator = Accumulator(batched(q), None if qv is None else batched(qv), sinks, options, launches, batched(out))
    for launch, keys, values in relay(_FUNCTION, plan, sharding, batched(k), batched(v)):
        accumulator.add(launch, keys, values)
    if not return_lse:
        return out
    return out, accumulator.lse[0] if q.dim() == 3 else accumulator.lse


def _run(lse: Tensor | None, left: int | None, right: int | None, **rest: Any) -> None:
    result = ring_attention(window=(left, right), return_lse=True, **rest)
    if lse is not None:
        lse.copy_(result[1])


_OP = Opaque(_FUNCTION, RingCall, _run, ("out", "lse"))
