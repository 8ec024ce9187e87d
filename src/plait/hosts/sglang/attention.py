"""The FlashAttention functions that SGLang's `fa3` and `fa4` backends call, and the merge of their results."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from plait.compat import sglang as drop_ins
from plait.core.shortcut import shortcut
from plait.hosts.sglang.route import HALVES, KERNELS, LAYERS, Route

_HEAD_SIZES = ((128, 128), (192, 128), (256, 256))
_LATENT_SIZES = (64, 512)
_FEW_ROWS = 32  # for each KV head of a request: what the decode kernel takes
_MANY_QUERIES = 256  # of the longest request. Fewer, on a long cache, leave the prefill kernel far from its floor


def _by_name(function: Callable[..., Any]) -> Callable[..., dict[str, Any]]:
    names = tuple(inspect.signature(function).parameters)
    return lambda args, kwargs: dict(zip(names, args, strict=False), **kwargs) if args else kwargs


_cached_arguments = _by_name(drop_ins.flash_attn_with_kvcache)
_varlen_arguments = _by_name(drop_ins.flash_attn_varlen_func)
_attend_to_cache = shortcut(drop_ins.flash_attn_with_kvcache)


@functools.wraps(drop_ins.flash_attn_with_kvcache)
def _with_kvcache(*args: Any, **kwargs: Any) -> Any:
    if _cached_arguments(args, kwargs).get("k") is not None:  # the append would come before a backend's refusal
        raise NotImplementedError("the call appends to the cache")
    return _attend_to_cache(*args, **kwargs)


def _why_untimed(q: Tensor, k: Tensor | None, v: Tensor, arguments: dict[str, Any]) -> str | None:
    if k is None or q.dtype not in HALVES or k.dtype not in HALVES:
        return "only 16-bit queries and keys are routed: FP8 would cost a copy of q, and a slower prefill"
    latent, sizes = arguments.get("qv") is not None, (q.shape[-1], v.shape[-1])
    if sizes != _LATENT_SIZES if latent else sizes not in _HEAD_SIZES:
        return f"head sizes of {sizes} have not been timed"
    queries = arguments.get("max_seqlen_q") or q.shape[-3]
    if queries == 1 or queries * q.shape[-2] <= _FEW_ROWS * k.shape[-2]:
        return None
    if latent:
        return f"latent attention is routed only for one query, or up to {_FEW_ROWS} rows"
    return (
        None
        if queries >= _MANY_QUERIES
        else f"over {_FEW_ROWS} rows of under {_MANY_QUERIES} queries suit neither kernel"
    )


def _why_cached_untimed(*args: Any, **kwargs: Any) -> str | None:
    arguments = _cached_arguments(args, kwargs)
    return _why_untimed(arguments["q"], arguments["k_cache"], arguments["v_cache"], arguments)


def _why_varlen_untimed(*args: Any, **kwargs: Any) -> str | None:
    arguments = _varlen_arguments(args, kwargs)
    return _why_untimed(arguments["q"], arguments["k"], arguments["v"], arguments)


CACHED = Route(
    "FlashAttention", f"{KERNELS}.flash_attention.flash_attn_with_kvcache", _with_kvcache, _why_cached_untimed
)
VARLEN = Route(
    CACHED.name,
    f"{KERNELS}.flash_attention.flash_attn_varlen_func",
    shortcut(drop_ins.flash_attn_varlen_func),
    _why_varlen_untimed,
)
# plait first copies the parts into a stack, where SGLang's merge is one launch.
MERGE = Route(
    "attention merge",
    f"{KERNELS}.merge_state.merge_state_triton",
    drop_ins.merge_state_triton,
    backends=("triton",),
    only_forced=True,
)
# This one is sgl_kernel's, which SGLang calls by position.
CUDA_MERGE = replace(MERGE, target=f"{LAYERS}.attention.flashattention_backend.merge_state_v2", any_parameters=True)
ROUTES = (CACHED, VARLEN, MERGE, CUDA_MERGE)
