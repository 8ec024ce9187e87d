"""What FLA's and SGLang's delta-rule functions over [batch, tokens, ...] have in common."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from plait.compat import _per_value
from plait.compat._errors import fail_as, on_behalf_of, refuse
from plait.core.checks import Dims, fail
from plait.delta.calls import SNAPSHOT_TOKENS, chunk_count
from plait.delta.ops import BetaGate, delta_decode, delta_prefill
from plait.delta.options import Gate

ALIASES = {"state": "initial_state", "slots": "initial_state_indices", "chunk_states": "h"}

# Each changes the result of some function of the same name, so `**kwargs` must not swallow it.
_NAMESAKE_OPTIONS = (
    "A_log",
    "allow_neg_eigval",
    "beta_is_raw",
    "cp_context",
    "dt_bias",
    "gk",
    "gv",
    "head_first",
    "initial_state_indices",
    "inplace_final_state",
    "lower_bound",
    "num_accepted_tokens",
    "output_intermediate_states",
    "return_intermediate_states",
    "ssm_state_indices",
    "track_state",
    "use_beta_sigmoid_in_kernel",
    "use_gate_in_kernel",
)


def refuse_namesake_options(function: str, kwargs: Mapping[str, Any]) -> None:
    if kwargs:
        fix = "it belongs to another delta-rule function; plait.delta_prefill takes raw gates and state pools"
        refuse(function, fix, **{name: kwargs.get(name) for name in _NAMESAKE_OPTIONS})


def check_ranks(function: str, **activations: Tensor) -> None:
    dims = Dims(function)
    for name, x in activations.items():
        if dims.rank(name, x) != 4:
            fail(
                function,
                f"{name} has shape {list(x.shape)}, but must be [batch, tokens, heads, dim]",
                f"packed sequences have a batch of 1, as in {name}[None]",
            )


def check_gate_rank(function: str, g: Tensor, *, per_channel: bool) -> None:
    """The native op takes either gate, so it would not notice GDN's passed for KDA's."""
    if Dims(function).rank("g", g) != 3 + per_channel:
        axes = "batch, tokens, value_heads" + (", key_dim" if per_channel else "")
        fix = "the gated_delta_rule functions take one decay per head, and the kda functions one per key channel"
        fail(function, f"g has shape {list(g.shape)}, but must be [{axes}]", fix)


def check_key_dim(function: str, k: Tensor) -> None:
    if k.shape[-1] > 256:
        fail_as(
            AssertionError, function, f"k has head size {k.shape[-1]}, above 256", "heads come before the head size"
        )


def count_sequences(function: str, q: Tensor, cu_seqlens: Tensor | None, states: Tensor | None = None) -> int:
    """The number of sequences. `states`, which may be their indices, must have a row for each."""
    sequences = q.shape[0]
    if cu_seqlens is not None:
        if sequences != 1:
            fail(
                function,
                f"The batch size is expected to be 1 rather than {sequences} with cu_seqlens",
                "pack the sequences, as in q.flatten(0, 1)[None], or drop cu_seqlens",
            )
        dims = Dims(function)
        dims.boundaries("cu_seqlens", cu_seqlens)
        sequences = dims["requests"]
    if states is not None and states.shape[:1] != (sequences,):
        fail(
            function,
            f"The number of initial states must be that of the sequences, {sequences}, got shape {list(states.shape)}",
            "pass one for each sequence",
        )
    return sequences


def constant(value: float, v: Tensor) -> Tensor:
    """A g or beta that is the same for every token and head."""
    return torch.full((), value, dtype=torch.float32, device=v.device).expand(v.shape[:3])


def optional_beta(beta: Tensor | None, v: Tensor) -> Tensor:
    return constant(1.0, v) if beta is None else beta


def raw_gate(A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None = None) -> Gate:
    """Upstream reads both parameters flat, and models keep them in shapes such as [1, 1, value_heads, 1]."""
    return Gate(None if A_log is None else A_log.flatten(), None if dt_bias is None else dt_bias.flatten(), lower_bound)


def new_chunk_states(k: Tensor, v: Tensor, cu_seqlens: Tensor | None, rows: int | None, *, v_first: bool) -> Tensor:
    """An unwritten h. Packed sequences get `rows` rows, or if that is unknown as many as any lengths can need."""
    batch, tokens, value_heads, value_dim = v.shape
    if cu_seqlens is None:
        rows = chunk_count(tokens)
    elif rows is None:
        rows = (tokens + (SNAPSHOT_TOKENS - 1) * (cu_seqlens.shape[0] - 1)) // SNAPSHOT_TOKENS
    matrix = (value_dim, k.shape[3]) if v_first else (k.shape[3], value_dim)
    return k.new_empty(batch, rows, value_heads, *matrix)


def advance(
    function: str,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    state: Tensor | None,
    *,
    cu_seqlens: Tensor | None,
    update_state: bool = True,
    chunk_states: Tensor | None = None,
    gv: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Runs (q, k, v, g, beta) from one [value_heads, value_dim, key_dim] state per sequence, and returns o."""
    with on_behalf_of(function, ALIASES):
        if gv is not None or Dims(function).rank("beta", inputs[4]) == 4:
            options |= {"cu_seqlens": cu_seqlens, "update_state": update_state}
            return _per_value.advance(function, inputs, gv, state, **options)
        if state is not None and update_state and chunk_states is None and _is_one_step(inputs, cu_seqlens):
            q, k, v, g, beta = (x.squeeze(1) for x in inputs)
            return delta_decode(q, k, v, g, beta, state, **options).unsqueeze(1)
        return delta_prefill(
            *inputs, state, cu_seqlens=cu_seqlens, update_state=update_state, chunk_states=chunk_states, **options
        )


def _is_one_step(inputs: tuple[Tensor, ...], cu_seqlens: Tensor | None) -> bool:
    # Packed sequences never qualify: N tokens in N sequences may be one each, or all in the first.
    return cu_seqlens is None and all(isinstance(x, Tensor) and x.dim() > 2 and x.shape[1] == 1 for x in inputs)


def advance_copy(
    function: str,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    initial_state: Tensor | None,
    *,
    output_final_state: bool,
    v_first: bool,
    cu_seqlens: Tensor | None,
    scale: float | None,
    normalize_qk: bool,
    gate: Gate | None = None,
    beta_gate: BetaGate | None = None,
    chunk_states: Tensor | None = None,
    gv: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`advance`, leaving `initial_state` alone. Returns o and, if asked, a new fp32 state in the same layout."""
    _, k, v, _, _ = inputs
    sequences = v.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    key_dim, value_dim = k.shape[3], v.shape[3]
    shape = (sequences, v.shape[2], *((value_dim, key_dim) if v_first else (key_dim, value_dim)))
    if initial_state is not None and initial_state.shape != shape:
        axes = "value_dim, key_dim" if v_first else "key_dim, value_dim"
        fail(
            function,
            f"initial_state has shape {list(initial_state.shape)}, "
            f"but must be [sequences, value_heads, {axes}] = {list(shape)}",
            "if the last two axes are swapped, pass initial_state.mT",
        )
    state = initial_state
    update_state = output_final_state or _is_one_step(inputs, cu_seqlens)
    if update_state:
        if state is None:
            state = v.new_zeros(shape, dtype=torch.float32)
        else:
            state = state.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    o = advance(
        function,
        inputs,
        state if v_first or state is None else state.mT,
        cu_seqlens=cu_seqlens,
        update_state=update_state,
        chunk_states=chunk_states if v_first or chunk_states is None else chunk_states.mT,
        gv=gv,
        scale=scale,
        normalize_qk=normalize_qk,
        gate=gate,
        beta_gate=beta_gate,
    )
    return o, state if output_final_state else None
