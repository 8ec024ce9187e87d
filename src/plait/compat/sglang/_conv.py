"""SGLang's causal convolutions, whose activations have their channels before their tokens.

A pool is [slots, channels, history], with any strides. A slot's history is its first width - 1 inputs, oldest first.
Each function returns a new tensor like x, in which padding is zero.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait.compat._errors import fail_as, on_behalf_of, refuse
from plait.compat.sglang._indices import leading
from plait.core.checks import Dims
from plait.core.shortcut import shortcut
from plait.delta.conv import causal_conv
from plait.delta.draft_conv import Tree, Windows, draft_conv

_PREFILL_ALIASES = {
    "state": "conv_states",
    "cu_seqlens": "query_start_loc",
    "slots": "cache_indices",
    "has_state": "has_initial_state",
    "pad_slot": "pad_slot_id",
}
_UPDATE_ALIASES = {
    "state": "conv_state",
    "slots": "conv_state_indices",
    "pad_slot": "pad_slot_id",
    "accepted": "num_accept_tokens",
    "windows": "intermediate_conv_window",
    "window_rows": "intermediate_state_indices",
    "first_child": "retrieve_next_token",
    "next_sibling": "retrieve_next_sibling",
    "parents": "retrieve_parent_token",
}
# Each changes the result of the causal-conv1d package's function of the same name.
_NAMESAKE_OPTIONS = ("seq_idx", "initial_states", "return_final_states", "final_states_out")
_ACTIVATIONS = (None, False, True, "silu", "swish")


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor | None,
    query_start_loc: Tensor,
    seq_lens_cpu: Sequence[int] | Tensor | None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: str | bool | None = "silu",
    pad_slot_id: int | None = -1,
    validate_data: bool = False,
    block_table: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """Prefill of the packed x [channels, tokens], updating `conv_states`. History is zero unless `has_initial_state`.

    `seq_lens_cpu` and `block_table` lay out SGLang's grid, and have no effect. Nor has `validate_data`.
    """
    function = "causal_conv1d_fn"
    fix = "pass query_start_loc for the sequences, and conv_states for their history"
    refuse(function, fix, **{name: kwargs.get(name) for name in _NAMESAKE_OPTIONS})
    if activation not in _ACTIVATIONS:
        refuse(function, "pass 'silu', 'swish' or None", **{f"activation={activation!r}": True})
    with on_behalf_of(function, _PREFILL_ALIASES, AssertionError):
        dims = Dims(function)
        dims.check("x", x, "channels tokens", fix="pack the sequences, and pass x.T if its channels come last")
        dims.check("weight", weight, "channels width", fix="channels come first in x, and weight has two axes")
        dims.boundaries("query_start_loc", query_start_loc)
        sequences = dims["requests"]
        if has_initial_state is None and conv_states is not None:
            has_initial_state = x.new_zeros(sequences, dtype=torch.bool)
        return causal_conv(
            x.T,
            weight,
            bias,
            _history(conv_states, weight),
            cu_seqlens=query_start_loc,
            slots=leading(cache_indices, sequences),
            has_state=leading(has_initial_state, sequences),
            activation="silu" if activation else None,
            pad_slot=-1 if pad_slot_id is None else pad_slot_id,
        ).T


@shortcut
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | bool | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    num_accept_tokens: Tensor | None = None,
    intermediate_conv_window: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    retrieve_next_token: Tensor | None = None,
    retrieve_next_sibling: Tensor | None = None,
    retrieve_parent_token: Tensor | None = None,
    pad_slot_id: int | None = -1,
    metadata: object = None,
    validate_data: bool = False,
) -> Tensor:
    """Decode or verify of x [batch, channels] or [batch, channels, tokens], updating `conv_state`.

    `intermediate_conv_window[intermediate_state_indices[n], t]` receives the history after token t of row n. In a tree,
    given by each draft's first child and next sibling, a draft follows its ancestors, and `retrieve_parent_token` is
    written. With `num_accept_tokens` the pool keeps all of a step's inputs, and the next step skips the rejected ones.
    `metadata` and `validate_data` have no effect.
    """
    function = "causal_conv1d_update"
    refuse(function, "the pool is not a circular buffer, so keep its inputs oldest first", cache_seqlens=cache_seqlens)
    if activation not in _ACTIVATIONS:
        fail_as(AssertionError, function, f"activation is {activation!r}", "pass 'silu', 'swish' or None")
    with on_behalf_of(function, _UPDATE_ALIASES, AssertionError):
        dims = Dims(function)
        single = dims.rank("x", x) == 2
        dims.check("x", x, "batch channels" if single else "batch channels tokens")
        dims.check("weight", weight, "channels width", fix="channels are axis 1 of x, and weight has two axes")
        dims.rank("conv_state", conv_state)
        x = x.unsqueeze(1) if single else x.mT
        batch, tokens, _ = x.shape
        slots, pad_slot = leading(conv_state_indices, batch), -1 if pad_slot_id is None else pad_slot_id
        windows = tree = None
        if intermediate_conv_window is not None:
            windows = Windows(intermediate_conv_window, leading(intermediate_state_indices, batch))
        if retrieve_next_token is not None and retrieve_next_sibling is not None:
            links = leading(retrieve_next_token, batch, tokens), leading(retrieve_next_sibling, batch, tokens)
            tree = Tree(*links, leading(retrieve_parent_token, batch, tokens))
        elif retrieve_next_token is not None or retrieve_next_sibling is not None:
            dims.fail("got only one of retrieve_next_token and retrieve_next_sibling", "a tree needs both")

        if num_accept_tokens is None and windows is None and tree is None:
            state = _history(conv_state, weight)
            out = causal_conv(
                x, weight, bias, state, slots=slots, activation="silu" if activation else None, pad_slot=pad_slot
            )
        else:
            out = draft_conv(
                x,
                weight,
                bias,
                conv_state,
                slots=slots,
                silu=bool(activation),
                pad_slot=pad_slot,
                accepted=leading(num_accept_tokens, batch),
                windows=windows,
                tree=tree,
            )
    return out.squeeze(1) if single else out.mT


def _history(pool: Tensor | None, weight: Tensor) -> Tensor | None:
    """The native op would use the end of a longer slot, where SGLang uses its start."""
    if (
        isinstance(pool, Tensor)
        and pool.dim() == 3
        and pool.shape[1] == weight.shape[0]
        and pool.shape[2] >= weight.shape[1]
    ):
        return pool[:, :, : weight.shape[1] - 1]
    return pool
