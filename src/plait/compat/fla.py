"""Drop-ins for the delta-rule functions of `fla.ops.gated_delta_rule` and `fla.ops.kda`, and for `fla.ops.attnres`.

q and k are [batch, tokens, key_heads, key_dim], v and o [batch, tokens, value_heads, value_dim], and beta
[batch, tokens, value_heads]. g is the natural log of the decay, or raw with `use_gate_in_kernel`. States are
[sequences, value_heads, key_dim, value_dim], with the last two axes swapped by `state_v_first`. Nothing is mutated, and
the final state is a new fp32 tensor, or None.

The length, not the name, picks the kernel: one token per row takes the decode kernel and the rest the chunked one.
"""

import warnings
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from plait.compat import _delta
from plait.compat._attnres import fused_attnres
from plait.compat._errors import fail_as, refuse
from plait.core.checks import Dims, fail
from plait.delta.calls import SNAPSHOT_TOKENS, chunk_count
from plait.delta.ops import BetaGate
from plait.delta.options import Gate

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_attnres",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
]

_NO_CONTEXT_PARALLEL = "give each rank whole sequences"


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """GDN, returning `(o, final_state)`. g [batch, tokens, value_heads] is the log decay, or raw with its flag.

    `gk` and `gv` add a log decay per key and value channel. `gv`, or a beta per value channel, takes a slow path.
    """
    function = "fused_recurrent_gated_delta_rule"
    v_first = _layout(function, state_v_first, kwargs)
    _delta.check_ranks(function, q=q, k=k, v=v)
    _delta.count_sequences(function, q, cu_seqlens, initial_state)
    gate = None
    if use_gate_in_kernel:
        for name, x in (("A_log", A_log), ("g", g)):
            if x is None:
                fail(function, f"use_gate_in_kernel needs {name}", "pass it, or drop the flag if g is a log decay")
        gate = _delta.raw_gate(A_log, dt_bias)
    beta_gate = _beta_gate(function, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    _delta.refuse_namesake_options(function, kwargs)
    if g is not None:
        _delta.check_gate_rank(function, g, per_channel=False)
    if gk is not None or gv is not None:
        g, gate = _summed_decay(function, g, gk, gate), None
    if g is None:
        g = _delta.constant(0.0, v)
    return _delta.advance_copy(
        function,
        (q, k, v, g, _delta.optional_beta(beta, v)),
        initial_state,
        output_final_state=output_final_state,
        v_first=v_first,
        cu_seqlens=cu_seqlens,
        scale=scale,
        normalize_qk=use_qk_l2norm_in_kernel,
        gate=gate,
        beta_gate=beta_gate,
        gv=gv,
    )


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """GDN, returning `(o, final_state)`. g [batch, tokens, value_heads] is the log decay, or raw with its flag.

    That flag, `use_gate_in_kernel`, comes through `kwargs` with `A_log` and `dt_bias`.
    """
    function = "chunk_gated_delta_rule"
    v_first = _layout(function, state_v_first, kwargs)
    _delta.check_ranks(function, q=q, k=k, v=v)
    if q.shape[2] != k.shape[2]:
        problem = f"q and k must have the same number of heads, got {q.shape[2]} and {k.shape[2]}"
        fail(function, problem, "only v may have more")
    _check_head_groups(ValueError, function, q, v)
    if "head_first" in kwargs:
        fail_as(DeprecationWarning, function, "head_first is gone", "drop it and pass [batch, tokens, heads, dim]")
    _check_chunk_size(function, kwargs, (16, 32, 64))
    refuse(function, _NO_CONTEXT_PARALLEL, cp_context=cp_context)
    _delta.count_sequences(function, q, cu_seqlens, initial_state)
    gate, A_log, dt_bias = None, kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    if kwargs.pop("use_gate_in_kernel", False):
        if A_log is None:
            fix = "pass it, or drop the flag if g is a log decay"
            fail_as(AssertionError, function, "use_gate_in_kernel needs A_log", fix)
        gate = _delta.raw_gate(A_log, dt_bias)
    beta_gate = _beta_gate(function, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    _delta.refuse_namesake_options(function, kwargs)
    _delta.check_gate_rank(function, g, per_channel=False)
    Dims(function).check("beta", beta, "batch tokens value_heads", fix="only recurrent functions take one per channel")
    return _delta.advance_copy(
        function,
        (q, k, v, g, beta),
        initial_state,
        output_final_state=output_final_state,
        v_first=v_first,
        cu_seqlens=cu_seqlens,
        scale=scale,
        normalize_qk=use_qk_l2norm_in_kernel,
        gate=gate,
        beta_gate=beta_gate,
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """KDA, returning `(o, final_state)`. g [..., value_heads, key_dim] is the log decay, or raw with its flag."""
    function = "fused_recurrent_kda"
    v_first = _layout(function, state_v_first, kwargs)
    _delta.check_ranks(function, q=q, k=k, v=v)
    _delta.count_sequences(function, q, cu_seqlens, initial_state)
    beta_gate = _beta_gate(function, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    gate = _kda_gate(function, A_log, dt_bias, lower_bound) if use_gate_in_kernel else None
    _delta.refuse_namesake_options(function, kwargs)
    _delta.check_gate_rank(function, g, per_channel=True)
    return _delta.advance_copy(
        function,
        (q, k, v, g, _delta.optional_beta(beta, v)),
        initial_state,
        output_final_state=output_final_state,
        v_first=v_first,
        cu_seqlens=cu_seqlens,
        scale=scale,
        normalize_qk=use_qk_l2norm_in_kernel,
        gate=gate,
        beta_gate=beta_gate,
    )


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None] | tuple[Tensor, Tensor | None, Tensor]:
    """KDA, returning `(o, final_state)`. g [..., value_heads, key_dim] is the log decay, or raw with its flag.

    `A_log` and `dt_bias` come through `kwargs`.

    `return_intermediate_states` appends h, [batch, chunks, ...]: the state entering each 64-token chunk, in k's dtype.
    With `cu_seqlens` but no `cu_seqlens_cpu`, h may end in spare rows, which are uninitialised.
    """
    function = "chunk_kda"
    v_first = _layout(function, state_v_first, kwargs)
    refuse(function, _NO_CONTEXT_PARALLEL, cp_context=cp_context)
    _delta.check_ranks(function, q=q, v=v)
    _delta.count_sequences(function, q, cu_seqlens, initial_state)
    if initial_state is not None and initial_state.dtype != torch.float32:
        problem = f"initial_state must be in float32, got {initial_state.dtype}"
        fail_as(AssertionError, function, problem, "pass initial_state.float()")
    A_log, dt_bias = kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    gate = _kda_gate(function, A_log, dt_bias, lower_bound) if use_gate_in_kernel else None
    chunk_size = _check_chunk_size(function, kwargs, (32, 64))
    if safe_gate and use_gate_in_kernel and (lower_bound is None or not -5 <= lower_bound < 0):
        problem = f"safe_gate needs a lower_bound in [-5, 0), got {lower_bound}"
        fail(function, problem, "pass the model's lower_bound, or drop safe_gate, which plait does not need")
    beta_gate = _beta_gate(function, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    _check_chunk_kda_shapes(function, q, k, v, g, beta)
    _delta.refuse_namesake_options(function, kwargs)
    h = None
    if return_intermediate_states:
        _check_intermediate_states(function, chunk_size, disable_recompute)
        rows = None
        if cu_seqlens_cpu is not None:
            rows = sum(chunk_count(end - start) for start, end in pairwise(cu_seqlens_cpu.tolist()))
        h = _delta.new_chunk_states(k, v, cu_seqlens, rows, v_first=v_first)
    o, final_state = _delta.advance_copy(
        function,
        (q, k, v, g, beta),
        initial_state,
        output_final_state=output_final_state,
        v_first=v_first,
        cu_seqlens=cu_seqlens,
        scale=scale,
        normalize_qk=use_qk_l2norm_in_kernel,
        gate=gate,
        beta_gate=beta_gate,
        chunk_states=None if h is None else h.flatten(0, 1),
    )
    return (o, final_state) if h is None else (o, final_state, h)


def _layout(function: str, state_v_first: bool, kwargs: dict[str, Any]) -> bool:
    if "transpose_state_layout" not in kwargs:
        return state_v_first
    if state_v_first:
        fail(function, "got both state_v_first and its old name, transpose_state_layout", "keep only state_v_first")
    if not torch.compiler.is_compiling():
        message = f"{function}: transpose_state_layout is deprecated: call it state_v_first"
        warnings.warn(message, DeprecationWarning, stacklevel=3)
    return bool(kwargs.pop("transpose_state_layout"))


def _beta_gate(function: str, sigmoid: bool, allow_neg_eigval: bool) -> BetaGate | None:
    if sigmoid:
        return "double_sigmoid" if allow_neg_eigval else "sigmoid"
    if allow_neg_eigval:
        fail(function, "allow_neg_eigval needs use_beta_sigmoid_in_kernel", "set both, or double beta and set neither")
    return None


def _kda_gate(function: str, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> Gate:
    if A_log is None and lower_bound is None:
        fail(
            function, "use_gate_in_kernel needs A_log or lower_bound", "pass one, or drop the flag if g is a log decay"
        )
    return _delta.raw_gate(A_log, dt_bias, lower_bound)


def _summed_decay(function: str, g: Tensor | None, gk: Tensor | None, gate: Gate | None) -> Tensor | None:
    """The final log decay of a head, plus that of its key channels if there is one, which makes it a KDA gate."""
    dims = Dims(function)
    dims.optional("g", g, "batch tokens value_heads")
    dims.optional("gk", gk, "batch tokens value_heads key_dim")
    if g is None:
        return gk
    g = g.float()
    if gate is not None and gate.A_log is not None:
        dims.check("A_log", gate.A_log, "value_heads")
        dims.optional("dt_bias", gate.dt_bias, "value_heads")
        g = -gate.A_log.float().exp() * torch.nn.functional.softplus(g if gate.dt_bias is None else g + gate.dt_bias)
    return g if gk is None else g.unsqueeze(-1) + gk


def _check_chunk_size(function: str, kwargs: dict[str, Any], allowed: tuple[int, ...]) -> int:
    chunk_size = kwargs.pop("chunk_size", 64)
    if chunk_size not in allowed:
        fail(function, f"chunk_size must be one of {allowed}, got {chunk_size}", "drop it: plait picks its own chunks")
    return int(chunk_size)


def _check_head_groups(kind: type[Exception], function: str, q: Tensor, v: Tensor) -> None:
    if q.shape[2] == 0 or v.shape[2] % q.shape[2]:
        problem = f"v's {v.shape[2]} heads must be divisible by q's {q.shape[2]}"
        fail_as(kind, function, problem, "the layout is [batch, tokens, heads, dim]")


def _check_chunk_kda_shapes(function: str, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> None:
    if Dims(function).rank("k", k) != 4 or q.shape != k.shape:
        problem = f"q and k must have the same shape, got {list(q.shape)} and {list(k.shape)}"
        fail_as(AssertionError, function, problem, "only v may have more heads or another head size")
    _delta.check_key_dim(function, k)
    _check_head_groups(AssertionError, function, q, v)
    per_head = (*q.shape[:2], v.shape[2])
    for name, x, shape, unit in (("g", g, (*per_head, q.shape[3]), "key channel"), ("beta", beta, per_head, "token")):
        if Dims(function).rank(name, x) != len(shape) or x.shape != shape:
            problem = f"{name} must have shape {list(shape)}, got {list(x.shape)}"
            fail_as(AssertionError, function, problem, f"pass one for each {unit} of each value head")


def _check_intermediate_states(function: str, chunk_size: int, disable_recompute: bool) -> None:
    option = "return_intermediate_states"
    if chunk_size != SNAPSHOT_TOKENS:
        problem = f"{option} with chunk_size={chunk_size} is not supported"
        fail_as(
            NotImplementedError, function, problem, f"states are {SNAPSHOT_TOKENS} tokens apart, so drop chunk_size"
        )
    if not torch.compiler.is_compiling() and not torch.is_inference_mode_enabled():
        fail_as(AssertionError, function, f"{option} needs inference mode", "call it under torch.inference_mode()")
    if disable_recompute:
        fail_as(AssertionError, function, f"{option} excludes disable_recompute", "drop disable_recompute")
