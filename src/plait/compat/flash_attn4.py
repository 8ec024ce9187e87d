"""Drop-ins for FlashAttention 4, `flash_attn.cute`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from plait.compat import _flash
from plait.compat._errors import on_behalf_of, refuse
from plait.softmax.ops import SignedWindow, attention

__all__ = ["flash_attn_func"]

_ALIASES = {**_flash.ALIASES, "sinks": "learnable_sink"}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int | None, int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    score_mod: Callable[..., Any] | None = None,
    score_mod_bwd: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    aux_scalars: Sequence[Any] | None = None,
    block_sparse_tensors: object = None,
    block_sparse_tensors_bwd: object = None,
    return_lse: bool = False,
    gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Attention over [batch, tokens, heads, dim], or its rank-5 form. Returns `(out, lse)`, or `(out, None)`.

    `out` has q's rank, and `lse` is fp32 [batch, heads, tokens]. An open side of `window_size` is None: a negative
    side is a real bound unless both are negative. Tuning and backward options have no effect.
    """
    function = "flash_attn_func"
    refuse(function, _flash.NO_QV, qv=qv)
    refuse(
        function,
        _flash.NO_MODS,
        gather_kv_indices=gather_kv_indices,
        score_mod=score_mod,
        mask_mod=mask_mod,
        aux_tensors=aux_tensors,
        aux_scalars=aux_scalars,
        block_sparse_tensors=block_sparse_tensors,
    )
    with on_behalf_of(function, _ALIASES, AssertionError):
        x = _flash.usual_ranks(function, q, k, v)
        left, right = _flash.window_sides(function, window_size)
        unbounded = left is not None and right is not None and left < 0 and right < 0
        result = attention(
            x.q,
            x.k,
            x.v,
            causal=causal,
            window=None if unbounded else SignedWindow(left, right),
            scale=softmax_scale,
            softcap=softcap,
            sinks=learnable_sink,
            num_splits=_flash.forced_splits(num_splits),
            return_lse=return_lse,
        )
    out, lse = result if isinstance(result, tuple) else (result, None)
    return x.like_q(out), lse
