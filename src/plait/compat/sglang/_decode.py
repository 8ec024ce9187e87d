"""SGLang's one-token decodes on a state pool, with and without a ReplaySSM ring.

A row of `mixed_qkv` is all of q, then all of k, then all of v. a and b are the raw projections behind the decay and
beta. The pool `initial_state` is [slots, value_heads, value_dim, key_dim], and a negative index is padding, which
outputs zeros. Each function writes `out` [batch, 1, value_heads, value_dim] and returns `(out, initial_state)`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from plait.compat._errors import on_behalf_of
from plait.core.checks import FLOATS, fail
from plait.core.shortcut import shortcut
from plait.delta.ops import delta_decode
from plait.delta.options import Gate, ReplayRing

_ALIASES = {
    "q": "part of mixed_qkv",
    "g": "a",
    "beta": "b",
    "state": "initial_state",
    "slots": "ssm_state_indices",
    "ring": "(d_cache, k_cache, g_cache, write_pos, force_flush)",
}
_QKV_AXES = "[B, 2 * H * K + HV * V]"


class _Packed(NamedTuple):
    """The tensors of a packed decode. a and dt_bias are flat over heads and key channels."""

    mixed_qkv: Tensor
    a: Tensor
    b: Tensor
    A_log: Tensor
    dt_bias: Tensor
    initial_state: Tensor
    out: Tensor
    ssm_state_indices: Tensor


@shortcut
def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """One GDN step, updating the pool. a and b are raw, [batch, value_heads]."""
    packed = _Packed(mixed_qkv, a, b, A_log, dt_bias, initial_state, out, ssm_state_indices)
    return _decode("fused_recurrent_gated_delta_rule_packed_decode", packed, scale, use_qk_l2norm_in_kernel, kda=False)


@shortcut
def fused_recurrent_kda_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    lower_bound: float | None = None,
) -> tuple[Tensor, Tensor]:
    """One KDA step on the pool. a is raw, [batch, value_heads * key_dim]; `lower_bound` picks the sigmoid gate."""
    function = "fused_recurrent_kda_packed_decode"
    packed = _Packed(mixed_qkv, a, b, A_log, dt_bias, initial_state, out, ssm_state_indices)
    return _decode(function, packed, scale, use_qk_l2norm_in_kernel, kda=True, lower_bound=lower_bound)


@shortcut
def helion_fused_recurrent_kda_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    lower_bound: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The same as `fused_recurrent_kda_packed_decode`, at any head size."""
    function = "helion_fused_recurrent_kda_packed_decode"
    packed = _Packed(mixed_qkv, a, b, A_log, dt_bias, initial_state, out, ssm_state_indices)
    return _decode(function, packed, scale, use_qk_l2norm_in_kernel, kda=True, lower_bound=lower_bound)


@shortcut
def helion_fused_recurrent_kda_replayssm_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    d_cache: Tensor,
    k_cache: Tensor,
    g_cache: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    write_pos: Tensor,
    force_flush: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    lower_bound: float | None = None,
) -> tuple[Tensor, Tensor]:
    """One KDA step on a `plait.ReplayRing`. a is raw, [batch, value_heads, key_dim] or flat, and dt_bias likewise."""
    function = "helion_fused_recurrent_kda_replayssm_decode"
    a, dt_bias = _flatten_kda_gate(function, a, dt_bias)
    packed = _Packed(mixed_qkv, a, b, A_log, dt_bias, initial_state, out, ssm_state_indices)
    ring = ReplayRing(d_cache, k_cache, g_cache, write_pos, force_flush, per_request=True)
    return _decode(function, packed, scale, use_qk_l2norm_in_kernel, kda=True, lower_bound=lower_bound, ring=ring)


@shortcut
def fused_recurrent_linear_replayssm_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    d_cache: Tensor,
    k_cache: Tensor,
    g_cache: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    write_pos: Tensor,
    force_flush: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    is_kda: bool = False,
    block_v: int | None = None,
    num_warps: int = 1,
    num_stages: int = 3,
    nk: int = 2,
) -> tuple[Tensor, Tensor]:
    """One GDN or KDA step on a `plait.ReplayRing`. a is raw.

    For KDA, a is [batch, value_heads, key_dim] and dt_bias [value_heads, key_dim].
    The last four arguments tune SGLang's kernel and have no effect.
    """
    function = "fused_recurrent_linear_replayssm_decode"
    if is_kda:
        _check_rank(function, "mixed_qkv", mixed_qkv, 2, _QKV_AXES)
        _check_rank(function, "initial_state", initial_state, 4, "[slots, HV, V, K]")
        channels = (initial_state.shape[1], initial_state.shape[3])
        _check_shape(function, "a", a, "[B, HV, K]", (*mixed_qkv.shape[:1], *channels))
        _check_shape(function, "dt_bias", dt_bias, "[HV, K]", channels)
        a, dt_bias = _flatten_kda_gate(function, a, dt_bias)
    packed = _Packed(mixed_qkv, a, b, A_log, dt_bias, initial_state, out, ssm_state_indices)
    ring = ReplayRing(d_cache, k_cache, g_cache, write_pos, force_flush, per_request=True)
    return _decode(function, packed, scale, use_qk_l2norm_in_kernel, kda=is_kda, ring=ring)


def _decode(
    function: str,
    packed: _Packed,
    scale: float,
    normalize_qk: bool,
    *,
    kda: bool,
    lower_bound: float | None = None,
    ring: ReplayRing | None = None,
) -> tuple[Tensor, Tensor]:
    _check_layouts(function, packed)
    key_heads = _check_sizes(function, packed, kda)
    if ring is not None:
        _check_ring(function, ring, packed, key_heads, kda)
    mixed_qkv, a, b, A_log, dt_bias, pool, out, slots = packed
    batch, (_, value_heads, value_dim, key_dim) = mixed_qkv.shape[0], pool.shape
    # The native op has one dtype for v and out, and SGLang does not.
    recast = out.dtype != mixed_qkv.dtype and out.dtype in FLOATS and mixed_qkv.dtype in FLOATS
    if recast:
        mixed_qkv = mixed_qkv.float()
    q, k, v = mixed_qkv.split_with_sizes((key_heads * key_dim, key_heads * key_dim, value_heads * value_dim), 1)
    with on_behalf_of(function, _ALIASES):
        o = delta_decode(
            q.view(batch, key_heads, key_dim),
            k.view(batch, key_heads, key_dim),
            v.view(batch, value_heads, value_dim),
            a.view(batch, value_heads, key_dim) if kda else a,
            b,
            pool,
            slots=slots,
            gate=Gate(A_log, dt_bias, lower_bound),
            beta_gate="sigmoid",
            normalize_qk=normalize_qk,
            scale=scale,
            ring=ring,
            out=None if recast else out.squeeze(1),
        )
    if recast:
        out.copy_(o.unsqueeze(1))
    return out, pool


def _check_tensor(function: str, name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        fail(function, f"`{name}` must be a tensor, got {type(x).__name__}", "no tensor but `force_flush` is optional")


def _check_rank(function: str, name: str, x: Tensor, rank: int, axes: str) -> None:
    _check_tensor(function, name, x)
    if x.dim() != rank:
        fail(function, f"`{name}` must be a {rank}D tensor (got ndim={x.dim()})", f"pass it as {axes}")


def _check_last_stride(function: str, name: str, x: Tensor) -> None:
    if x.stride(-1) != 1:
        fix = "allocate it that way, as a copy would lose the update" if x.dim() == 4 else f"pass {name}.contiguous()"
        fail(function, f"`{name}` must be contiguous in its last axis (got strides {x.stride()})", fix)


def _check_shape(function: str, name: str, x: Tensor, axes: str, shape: tuple[int, ...]) -> None:
    _check_tensor(function, name, x)
    if x.shape != shape:
        fail(
            function,
            f"`{name}` must have shape {axes} = {list(shape)} (got {list(x.shape)})",
            "B is the rows of `mixed_qkv`, and `initial_state` is read as [slots, HV, V, K]",
        )


def _flatten_kda_gate(function: str, a: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    for name, x, rank in (("a", a, 2), ("dt_bias", dt_bias, 1)):
        _check_tensor(function, name, x)
        if x.dim() not in (rank, rank + 1) or not x.is_contiguous():
            problem = f"`{name}` must be a contiguous {rank}D or {rank + 1}D tensor"
            got = f"shape {list(x.shape)}, strides {x.stride()}"
            fail(function, f"{problem} (got {got})", f"pass {name}.contiguous(), ending in [HV, K] or [HV * K]")
    return a.flatten(1), dt_bias.flatten()


def _check_layouts(function: str, packed: _Packed) -> None:
    """Ranks, strides and devices, in SGLang's order."""
    mixed_qkv, a, b, A_log, dt_bias, pool, out, slots = packed
    _check_rank(function, "mixed_qkv", mixed_qkv, 2, _QKV_AXES)
    _check_last_stride(function, "mixed_qkv", mixed_qkv)
    _check_rank(function, "a", a, 2, "[B, HV], or [B, HV * K] for KDA")
    _check_rank(function, "b", b, 2, "[B, HV]")
    _check_last_stride(function, "a", a)
    _check_last_stride(function, "b", b)
    _check_rank(function, "A_log", A_log, 1, "[HV]")
    _check_rank(function, "dt_bias", dt_bias, 1, "[HV], or [HV * K] for KDA")
    _check_last_stride(function, "A_log", A_log)
    _check_last_stride(function, "dt_bias", dt_bias)
    _check_rank(function, "ssm_state_indices", slots, 1, "[B]")
    _check_tensor(function, "initial_state", pool)
    _check_tensor(function, "out", out)
    if not out.is_contiguous():
        fail(function, f"`out` must be contiguous (got strides {out.stride()})", "allocate it with torch.empty")
    device = mixed_qkv.device
    for name, x in zip(packed._fields, packed, strict=True):
        if x.device != device:
            problem = f"`{name}` must be on the same device as `mixed_qkv`, {device} (got {x.device})"
            fail(function, problem, "move it there")


def _check_sizes(function: str, packed: _Packed, kda: bool) -> int:
    """Sizes, in SGLang's order. Returns the number of key heads, which only the width of `mixed_qkv` shows."""
    mixed_qkv, a, b, A_log, dt_bias, pool, out, slots = packed
    batch, width = mixed_qkv.shape
    for name, x in (("a", a), ("b", b), ("ssm_state_indices", slots)):
        if x.shape[0] != batch:
            problem = f"`{name}` must have the batch size of `mixed_qkv`, {batch} (got {x.shape[0]})"
            fail(function, problem, "pass one row for each token")
    _check_rank(function, "initial_state", pool, 4, "the whole pool, [slots, HV, V, K]")
    _check_last_stride(function, "initial_state", pool)
    _, value_heads, value_dim, key_dim = pool.shape
    gates = value_heads * key_dim if kda else value_heads
    _check_shape(function, "a", a, "[B, HV * K]" if kda else "[B, HV]", (batch, gates))
    _check_shape(function, "b", b, "[B, HV]", (batch, value_heads))
    _check_shape(function, "A_log", A_log, "[HV]", (value_heads,))
    _check_shape(function, "dt_bias", dt_bias, "[HV * K]" if kda else "[HV]", (gates,))
    _check_shape(function, "out", out, "[B, 1, HV, V]", (batch, 1, value_heads, value_dim))
    qk_width = width - value_heads * value_dim
    if qk_width <= 0 or key_dim == 0 or qk_width % (2 * key_dim):
        fail(
            function,
            f"`mixed_qkv` leaves {qk_width} columns for q and k, which is not a positive multiple of 2 * {key_dim}",
            "its width is 2 * H * K + HV * V, and `initial_state` is read as [slots, HV, V, K]",
        )
    key_heads = qk_width // (2 * key_dim)
    if value_heads % key_heads:
        fail(
            function,
            f"`mixed_qkv` holds {key_heads} key heads, which do not divide the pool's {value_heads} value heads",
            "its width is 2 * H * K + HV * V",
        )
    return key_heads


def _check_ring(function: str, ring: ReplayRing, packed: _Packed, key_heads: int, kda: bool) -> None:
    batch, (_, value_heads, value_dim, key_dim) = packed.mixed_qkv.shape[0], packed.initial_state.shape
    _check_tensor(function, "write_pos", ring.cursor)
    for name, x in (("write_pos", ring.cursor), ("force_flush", ring.flush)):
        if x is not None and (x.dtype != torch.int32 or x.shape != (batch,)):
            problem = f"`{name}` must be int32 of shape [{batch}] (got {x.dtype}, {list(x.shape)})"
            fail(function, problem, "pass one entry for each batch row, not for each slot")
    _check_rank(function, "d_cache", ring.d, 4, "[slots, HV, L, V]")
    slots, _, length, _ = ring.d.shape
    _check_shape(function, "d_cache", ring.d, "[slots, HV, L, V]", (slots, value_heads, length, value_dim))
    _check_shape(function, "k_cache", ring.k, "[slots, H, L, K]", (slots, key_heads, length, key_dim))
    decays = (slots, value_heads, length, key_dim) if kda else (slots, value_heads, length)
    _check_shape(function, "g_cache", ring.g, "[slots, HV, L, K]" if kda else "[slots, HV, L]", decays)
    if ring.g.dtype != torch.float32:
        fail(function, f"`g_cache` must be float32 (got {ring.g.dtype})", "allocate it as float32")
