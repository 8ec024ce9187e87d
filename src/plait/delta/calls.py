"""The checked arguments of each delta-rule op, as every backend gets them.

Tensors have any strides. A packed activation has a batch of 1 and its `cu_seqlens`.
"""

from typing import NamedTuple

from torch import Tensor

SNAPSHOT_TOKENS = 64  # the spacing of the states that a prefill can give out, whatever chunks a backend works in


def chunk_count(tokens: int) -> int:
    return (tokens + SNAPSHOT_TOKENS - 1) // SNAPSHOT_TOKENS


class PrefillCall(NamedTuple):
    q: Tensor  # [batch, tokens, key_heads, key_dim]
    k: Tensor
    v: Tensor  # [batch, tokens, value_heads, value_dim]
    g: Tensor  # [batch, tokens, value_heads] or [batch, tokens, value_heads, key_dim]
    beta: Tensor  # [batch, tokens, value_heads]
    out: Tensor
    state: Tensor | None  # [slots, value_heads, value_dim, key_dim]
    slots: Tensor | None
    has_state: Tensor | None
    cu_seqlens: Tensor | None
    chunk_states: Tensor | None
    snapshot_states: Tensor | None
    snapshot_chunk: Tensor | None
    A_log: Tensor | None  # [value_heads]
    dt_bias: Tensor | None  # shaped like one token of g
    raw_gate: bool
    lower_bound: float | None
    sigmoid_scale: float | None  # beta is this times the sigmoid of the input; None if it is final
    scale: float
    normalize_qk: bool
    pad_slot: int
    compute_padding: bool
    update_state: bool

    @property
    def unwritten(self) -> tuple[str, ...]:
        """The fields that the op may write, but that this call only reads."""
        return () if self.update_state else ("state",)


class DecodeCall(NamedTuple):
    q: Tensor  # [requests, key_heads, key_dim]; the rest also lack PrefillCall's token axis
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    out: Tensor
    state: Tensor
    slots: Tensor | None
    ring_d: Tensor | None
    ring_k: Tensor | None
    ring_g: Tensor | None
    ring_cursor: Tensor | None
    ring_flush: Tensor | None
    A_log: Tensor | None
    dt_bias: Tensor | None
    raw_gate: bool
    lower_bound: float | None
    sigmoid_scale: float | None
    scale: float
    normalize_qk: bool
    pad_slot: int


class ConvCall(NamedTuple):
    x: Tensor  # [batch, tokens, channels]
    weight: Tensor  # [channels, width]
    bias: Tensor | None
    out: Tensor
    state: Tensor | None  # [slots, channels, history]
    slots: Tensor | None
    has_state: Tensor | None
    cu_seqlens: Tensor | None
    silu: bool
    pad_slot: int


class NormCall(NamedTuple):
    x: Tensor  # [batch, tokens, heads, dim]
    z: Tensor
    weight: Tensor  # [dim]
    out: Tensor
    eps: float
    silu: bool  # or else a sigmoid
