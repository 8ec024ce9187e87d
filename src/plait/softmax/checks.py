"""The softmax functions' checks of shapes, dtypes and scalar options. None reads a tensor's values."""

import math
import operator
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from plait.core.checks import FLOATS, INDICES, Dims, dtype_name, is_int
from plait.softmax.options import E4M3, FAR, SignedWindow, Window

Scalars = tuple[float, float, int | None, int | None, int, int]  # AttentionCall's fields from `scale` on


def _check_activation(
    dims: Dims, name: str, x: Tensor, axes: str, cu_name: str, packed: bool, dtypes: Sequence[torch.dtype]
) -> None:
    rank = dims.rank(name, x)
    if packed and rank != 3:
        dims.fail(
            f"{name} has shape {list(x.shape)}, but with {cu_name} it must be packed [tokens, heads, dim]",
            f"pass {name}.flatten(0, 1), or drop {cu_name}" if rank == 4 else f"reshape {name} to three axes",
        )
    if not packed and rank != 4:
        dims.fail(
            f"{name} has shape {list(x.shape)}, but without {cu_name} it must be dense [batch, tokens, heads, dim]",
            f"pass {cu_name} if it is packed, or add the missing axis" if rank == 3 else f"reshape {name} to four axes",
        )
    dims.check(name, x, axes if packed else f"requests {axes}", dtypes)


def check_queries(dims: Dims, q: Tensor, cu_seqlens_q: Tensor | None) -> None:
    _check_activation(dims, "q", q, "q_tokens heads dim", "cu_seqlens_q", cu_seqlens_q is not None, FLOATS)
    if cu_seqlens_q is not None:
        dims.boundaries("cu_seqlens_q", cu_seqlens_q)


def key_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """What keys and values may be stored as, beside activations of `dtype`."""
    return (dtype, E4M3) if dtype in (torch.bfloat16, torch.float16) else (dtype,)


def check_fp8(dims: Dims, name: str, x: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    """Says more than the check of dtypes would, whose advice is to convert a whole cache."""
    if not isinstance(x, Tensor) or x.dtype in dtypes or not dtype_name(x.dtype).startswith("float8"):
        return
    if x.dtype != E4M3:
        dims.fail(
            f"{name} has dtype {dtype_name(x.dtype)}, but the only FP8 format is float8_e4m3fn",
            "store keys and values as torch.float8_e4m3fn, or in 16 bits",
        )
    if torch.float32 in dtypes:
        dims.fail(
            f"{name} is FP8, which needs 16-bit activations, but they are float32",
            "make them torch.bfloat16 or torch.float16 tensors",
        )


def check_keys(
    dims: Dims,
    k: Tensor,
    v: Tensor,
    cu_name: str,
    cu_seqlens: Tensor | None,
    dtypes: Sequence[torch.dtype] = (*FLOATS, E4M3),
) -> None:
    packed = cu_seqlens is not None
    check_fp8(dims, "k", k, dtypes)
    _check_activation(dims, "k", k, "kv_tokens kv_heads dim", cu_name, packed, dtypes)
    _check_activation(dims, "v", v, "kv_tokens kv_heads value_dim", cu_name, packed, (k.dtype,))
    if cu_seqlens is not None:
        dims.boundaries(cu_name, cu_seqlens)


def check_cache(
    dims: Dims, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, cache_seqlens: Tensor, dtype: torch.dtype
) -> None:
    """`dtype` is that of the queries, or of the tokens to append."""
    fix = "pass a view in that order; a flat cache takes .unflatten(0, (-1, page_size))"
    check_fp8(dims, "k_cache", k_cache, key_dtypes(dtype))
    dims.check("k_cache", k_cache, "pages page_size kv_heads dim", key_dtypes(dtype), fix)
    dims.check("v_cache", v_cache, "pages page_size kv_heads value_dim", (k_cache.dtype,), fix)
    dims.check("page_table", page_table, "requests max_pages", INDICES, "pass one row of pages for each request")
    dims.check("cache_seqlens", cache_seqlens, "requests", INDICES, "pass one length for each request, not totals")
    if dims["page_size"] == 0:
        dims.fail(f"k_cache has shape {list(k_cache.shape)}, but page_size must be at least 1")
    # Makes them constants under torch.compile, which can fail on two halves of a cache if all its strides are symbols.
    for axis in ("page_size", "kv_heads"):
        operator.index(dims[axis])


def check_heads(dims: Dims, k_name: str) -> None:
    for axis in ("heads", "kv_heads", "dim", "value_dim"):
        if dims[axis] == 0:
            dims.fail(f"{axis} is 0, but head counts and head sizes must be at least 1")
    if dims["heads"] % dims["kv_heads"]:
        dims.fail(
            f"q has {dims['heads']} heads, which is not a multiple of the {dims['kv_heads']} heads of {k_name}",
            "heads come after tokens, so a [batch, heads, tokens, dim] tensor needs .transpose(1, 2)",
        )


def check_extras(
    dims: Dims, q: Tensor, packed: bool, sinks: Tensor | None, qv: Tensor | None, out: Tensor | None
) -> None:
    dims.optional("sinks", sinks, "heads", fix="pass one logit for each query head")
    axes = "q_tokens heads value_dim" if packed else "requests q_tokens heads value_dim"
    fix = "give it q's layout and v's head size"
    dims.optional("qv", qv, axes, (q.dtype,), fix)
    dims.optional("out", out, axes, (q.dtype,) if q.dtype == torch.float32 else (q.dtype, torch.float32), fix)


def expand_scale(dims: Dims, name: str, scale: Tensor | None, k_name: str, k: Tensor) -> Tensor | None:
    """Checks a scale of the stored keys or values, and returns a view of it as [requests, kv_heads]."""
    if scale is None:
        return None
    if k.dtype != E4M3:
        dims.fail(
            f"{name} is given, but {k_name} has dtype {dtype_name(k.dtype)}",
            f"drop {name}, which is only for keys and values stored as torch.float8_e4m3fn",
        )
    if not isinstance(scale, Tensor):
        dims.fail(f"{name} must be a tensor, got {type(scale).__name__}", "pass an fp32 tensor on the keys' device")
    if scale.dim() == 1:
        axes = "1" if scale.shape[0] == 1 else "kv_heads"
    else:
        axes = "requests kv_heads" if scale.dim() else ""
    dims.check(name, scale, axes, (torch.float32,), "pass one scale, one for each KV head, or [requests, kv_heads]")
    return scale.expand(dims["requests"], dims["kv_heads"])


def _count(dims: Dims, name: str, value: int | None, fix: str) -> int:
    if value is None:
        return 0
    if not is_int(value) or value < 1:
        dims.fail(f"{name} is {value!r}, but must be an int, 1 or more", fix)
    return min(int(value), FAR)


def _finite(dims: Dims, name: str, value: float) -> float:
    if not isinstance(value, (float, Real)) or not -math.inf < value < math.inf:
        dims.fail(f"{name} is {value!r}, but must be a finite number", "pass a Python float, or None for the default")
    return float(value)


def _side(dims: Dims, window: Window, side: int | None) -> int | None:
    if side is None:
        return None
    if not is_int(side) or (side < 0 and not isinstance(window, SignedWindow)):
        dims.fail(f"window is {window!r}, but each side must be an int, 0 or more", "pass None for an open side")
    return None if side >= FAR else max(int(side), -FAR)


def scalars(
    dims: Dims,
    scale: float | None,
    softcap: float | None,
    causal: bool,
    window: Window | None,
    chunk: int | None,
    num_splits: int | None,
    has_qv: bool = False,
) -> Scalars:
    """Checks attention's scalar options, and returns them as the backends take them."""
    terms = dims["dim"] + (dims["value_dim"] if has_qv else 0)
    scale = terms**-0.5 if scale is None else _finite(dims, "scale", scale)
    softcap = 0.0 if softcap is None else _finite(dims, "softcap", softcap)
    if softcap < 0:
        dims.fail(f"softcap is {softcap}, but must be 0 or more", "pass None for no cap")
    left = right = None
    if window is not None:
        if not isinstance(window, (tuple, list)) or len(window) != 2:
            dims.fail(
                f"window is {window!r}, but must be a pair (left, right)",
                "for the last W tokens, the query's own included, pass (W - 1, 0)",
            )
        left, right = _side(dims, window, window[0]), _side(dims, window, window[1])
    chunk = _count(dims, "chunk", chunk, "pass None for no chunks")
    num_splits = _count(dims, "num_splits", num_splits, "pass None to let plait choose")
    return scale, softcap, left, 0 if causal else right, chunk, num_splits


def part_axes(packed: bool) -> tuple[str, str]:
    """The axes of one partial output, and of its `lse`."""
    return ("tokens heads dim", "heads tokens") if packed else ("batch tokens heads dim", "batch heads tokens")


def _stack(
    dims: Dims, name: str, parts: Sequence[Tensor] | Tensor, axes: str, dtypes: Sequence[torch.dtype], fix: str
) -> Tensor:
    if isinstance(parts, Tensor):
        dims.check(name, parts, f"parts {axes}", dtypes, fix)
        return parts
    for index, part in enumerate(parts):
        dims.check(f"{name}[{index}]", part, axes, dtypes, fix)
    with torch.autocast("cpu", enabled=False):  # its rule for stack fails on the other 16-bit dtype
        return torch.stack(list(parts))


def stack_parts(dims: Dims, outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """Checks the partial results of a merge, and returns them stacked on a first axis."""
    counts = []
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, (Tensor, Sequence)) or (isinstance(parts, Tensor) and parts.dim() == 0):
            dims.fail(f"{name} must be a sequence of tensors or a stack of them, got {type(parts).__name__}")
        counts.append(parts.shape[0] if isinstance(parts, Tensor) else len(parts))
    if counts[0] != counts[1] or counts[0] == 0:
        dims.fail(f"outs has {counts[0]} parts and lses has {counts[1]}", "pass at least one part, each with its lse")
    rank = outs.dim() - 1 if isinstance(outs, Tensor) else dims.rank("outs[0]", outs[0])
    out_axes, lse_axes = part_axes(packed=rank <= 3)
    return (
        _stack(dims, "outs", outs, out_axes, FLOATS, "pass each part as attention returns it"),
        _stack(dims, "lses", lses, lse_axes, (torch.float32,), "an lse with heads last needs .transpose(-1, -2)"),
    )
