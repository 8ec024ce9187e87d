"""SGLang's delta-rule functions over whole sequences.

q and k are [batch, tokens, key_heads, key_dim], v and o [batch, tokens, value_heads, value_dim], and beta
[batch, tokens, value_heads]. States and pools are [rows, value_heads, value_dim, key_dim].
"""

from typing import Any

import torch
from torch import Tensor

from plait.compat import _delta
from plait.compat._errors import fail_as, on_behalf_of, refuse
from plait.core.checks import Dims
from plait.delta.ops import delta_prefill
from plait.delta.options import Snapshot

_KDA_ALIASES = {**_delta.ALIASES, "snapshot": "(track_state, track_chunk_idx)"}


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """GDN, with g [batch, tokens, value_heads] the log decay. Returns o and, if asked, a new fp32 final state."""
    function = "fused_recurrent_gated_delta_rule"
    _delta.check_ranks(function, q=q, k=k, v=v)
    _delta.count_sequences(function, q, cu_seqlens, initial_state)
    if scale is not None and not scale > 0:
        fail_as(AssertionError, function, f"scale must be positive, got {scale}", "None means key_dim ** -0.5")
    _delta.check_gate_rank(function, g, per_channel=False)
    return _delta.advance_copy(
        function,
        (q, k, v, g, _delta.optional_beta(beta, v)),
        initial_state,
        output_final_state=output_final_state,
        v_first=True,
        cu_seqlens=cu_seqlens,
        scale=scale,
        normalize_qk=use_qk_l2norm_in_kernel,
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    use_qk_l2norm_in_kernel: bool = True,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """KDA, with g [batch, tokens, value_heads, key_dim] the log decay. Returns `(o, final_state)`.

    The final state is `initial_state`, updated in place, unless `inplace_final_state` is false.
    """
    function = "fused_recurrent_kda"
    _delta.check_ranks(function, q=q, k=k, v=v)
    sequences = _delta.count_sequences(function, q, cu_seqlens)
    _refuse_namesake_options(function, kwargs)
    _delta.check_gate_rank(function, g, per_channel=True)
    if initial_state is None:
        state = v.new_zeros(sequences, *v.shape[2:], k.shape[3], dtype=torch.float32)
    elif inplace_final_state:
        state = initial_state
    else:
        state = initial_state[:sequences].clone(memory_format=torch.contiguous_format)
    inputs = (q, k, v, g, _delta.optional_beta(beta, v))
    o = _delta.advance(
        function, inputs, state, cu_seqlens=cu_seqlens, scale=scale, normalize_qk=use_qk_l2norm_in_kernel
    )
    return o, state


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    inplace_update: bool = True,
) -> tuple[Tensor, None, Tensor]:
    """GDN prefill on the pool `initial_state`, with g [batch, tokens, value_heads] the log decay.

    Returns `(o, None, h)`. h is [batch, chunks, value_heads, value_dim, key_dim] in k's dtype: the state entering each
    64-token chunk. With `cu_seqlens` it may end in spare rows, which are uninitialised.
    """
    function = "chunk_gated_delta_rule"
    _delta.check_ranks(function, q=q, k=k, v=v)
    if not q.dtype == k.dtype == v.dtype or q.dtype == torch.float32:
        problem = f"q, k and v must share bfloat16 or float16, got {q.dtype}, {k.dtype} and {v.dtype}"
        fail_as(AssertionError, function, problem, "cast them, or use plait.delta_prefill for float32")
    if Dims(function).rank("beta", beta) != 3:
        problem = f"beta must be of shape [batch, tokens, value_heads], got {list(beta.shape)}"
        fail_as(AssertionError, function, problem, "pass one for each token of each value head")
    if head_first:
        fail_as(DeprecationWarning, function, "head_first is deprecated", "pass [batch, tokens, heads, dim]")
    _delta.count_sequences(function, q, cu_seqlens, initial_state_indices)
    _delta.check_key_dim(function, k)
    _delta.check_gate_rank(function, g, per_channel=False)
    h = _delta.new_chunk_states(k, v, cu_seqlens, None, v_first=True)
    with on_behalf_of(function, _delta.ALIASES):
        o = delta_prefill(
            q,
            k,
            v,
            g,
            beta,
            initial_state,
            cu_seqlens=cu_seqlens,
            slots=initial_state_indices,
            normalize_qk=use_qk_l2norm_in_kernel,
            scale=scale,
            compute_padding=True,
            update_state=inplace_update,
            chunk_states=h.flatten(0, 1),
        )
    return o, None, h


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_intermediate_states: bool = False,
    track_state: Tensor | None = None,
    track_chunk_idx: Tensor | None = None,
    beta_is_raw: bool = False,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    **kwargs: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """KDA prefill on the pool `initial_state`. Returns a new o, or `(o, h)`.

    g [batch, tokens, value_heads, key_dim] is the log decay, or raw if `A_log` is given. h is as in
    `chunk_gated_delta_rule`, with as many rows as `chunk_indices` if that is given. `track_state[n]` receives, in fp32,
    the state entering chunk `track_chunk_idx[n]` of sequence n.
    """
    function = "chunk_kda"
    _delta.check_ranks(function, q=q, k=k, v=v)
    _delta.count_sequences(function, q, cu_seqlens, initial_state_indices)
    snapshot = _snapshot(function, track_state, track_chunk_idx)
    _delta.check_key_dim(function, k)
    _refuse_namesake_options(function, kwargs)
    _delta.check_gate_rank(function, g, per_channel=True)
    h = None
    if output_intermediate_states:
        rows = None if chunk_indices is None else chunk_indices.shape[0]
        h = _delta.new_chunk_states(k, v, cu_seqlens, rows, v_first=True)
    with on_behalf_of(function, _KDA_ALIASES):
        o = delta_prefill(
            q,
            k,
            v,
            g,
            beta,
            initial_state,
            cu_seqlens=cu_seqlens,
            slots=initial_state_indices,
            gate=None if A_log is None else _delta.raw_gate(A_log, dt_bias, lower_bound),
            beta_gate="sigmoid" if beta_is_raw else None,
            normalize_qk=use_qk_l2norm_in_kernel,
            scale=scale,
            compute_padding=True,
            chunk_states=None if h is None else h.flatten(0, 1),
            snapshot=snapshot,
        )
    return o if h is None else (o, h)


def _refuse_namesake_options(function: str, kwargs: dict[str, Any]) -> None:
    """Also refuses those that ask, by being false, for what the KDA functions do not do."""
    _delta.refuse_namesake_options(function, kwargs)
    for name in ("inplace_update", "inplace_final_state", "state_v_first", "transpose_state_layout"):
        if kwargs.get(name) is False:
            fix = "plait.delta_prefill takes update_state=False, and state.mT for the other layout"
            refuse(function, fix, **{f"{name}=False": True})


def _snapshot(function: str, states: Tensor | None, chunk: Tensor | None) -> Snapshot | None:
    if states is None and chunk is None:
        return None
    if states is None or chunk is None:
        fail_as(AssertionError, function, "got only one of track_state and track_chunk_idx", "pass them together")
    if states.dtype != torch.float32:
        fail_as(AssertionError, function, f"track_state must be fp32, got {states.dtype}", "allocate it as float32")
    return Snapshot(states, chunk)
