"""The checked arguments of each delta-rule op, as every backend gets them.

Tensors have any strides. A packed activation has a batch of 1 and its `cu_seqlens`.
"""

from typing import Any, NamedTuple

from torch import Tensor

SNAPSHOT_TOKENS = 64  # the spacing of the states that a prefill can give out, whatever chunks a backend works in
MAX_DRAFTS = 16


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
    ring_per_request: bool
    conv_state: Tensor | None  # [slots, channels, history]
    conv_weight_q: Tensor | None  # [key_heads * key_dim, width]
    conv_weight_k: Tensor | None
    conv_weight_v: Tensor | None
    conv_bias: Tensor | None  # [channels]
    conv_silu: bool
    norm_z: Tensor | None  # like v
    norm_weight: Tensor | None
    norm_eps: float
    norm_silu: bool  # or else a sigmoid
    A_log: Tensor | None
    dt_bias: Tensor | None
    raw_gate: bool
    lower_bound: float | None
    sigmoid_scale: float | None
    scale: float
    normalize_qk: bool
    pad_slot: int


class CommitCall(NamedTuple):
    """Without drafts it only flushes. With snapshots it has no `last`, and writes every draft's result to them."""

    state: Tensor
    slots: Tensor | None
    last: Tensor | None  # [requests]
    drafts_d: Tensor | None
    drafts_k: Tensor | None
    drafts_g: Tensor | None
    drafts_paths: Tensor | None
    drafts_x: Tensor | None
    ring_d: Tensor | None
    ring_k: Tensor | None
    ring_g: Tensor | None
    ring_cursor: Tensor | None
    ring_flush: Tensor | None
    ring_per_request: bool
    conv_state: Tensor | None
    snapshots: Tensor | None
    conv_snapshots: Tensor | None
    pad_slot: int

    @property
    def requests(self) -> int:
        return len(next(x for x in (self.drafts_paths, self.slots) if x is not None))


class VerifyCall(NamedTuple):
    q: Tensor  # q to `out` are as in PrefillCall, and the ring, convolution and norm as in DecodeCall
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    out: Tensor
    state: Tensor
    slots: Tensor | None
    cu_seqlens: Tensor | None
    parents: Tensor | None  # [requests, drafts]
    drafts_d: Tensor
    drafts_k: Tensor
    drafts_g: Tensor
    drafts_paths: Tensor
    drafts_x: Tensor | None
    snapshots: Tensor | None  # [requests, drafts, value_heads, value_dim, key_dim]
    conv_snapshots: Tensor | None  # [requests, drafts, channels, history]
    ring_d: Tensor | None
    ring_k: Tensor | None
    ring_g: Tensor | None
    ring_cursor: Tensor | None
    ring_per_request: bool
    conv_state: Tensor | None
    conv_weight_q: Tensor | None
    conv_weight_k: Tensor | None
    conv_weight_v: Tensor | None
    conv_bias: Tensor | None
    conv_silu: bool
    norm_z: Tensor | None
    norm_weight: Tensor | None
    norm_eps: float
    norm_silu: bool
    A_log: Tensor | None
    dt_bias: Tensor | None
    raw_gate: bool
    lower_bound: float | None
    sigmoid_scale: float | None
    scale: float
    normalize_qk: bool
    pad_slot: int

    def snapshot_call(self) -> CommitCall:
        """What fills the snapshots, once the drafts are written."""
        shared: dict[str, Any] = {name: getattr(self, name, None) for name in CommitCall._fields}
        conv_state = None if self.conv_snapshots is None else self.conv_state
        return CommitCall(**shared)._replace(conv_state=conv_state)


class CursorCall(NamedTuple):
    """Moves cursors on by one step, or by the accepted drafts, or back to 0."""

    ring_cursor: Tensor
    ring_flush: Tensor | None
    ring_per_request: bool
    slots: Tensor
    last: Tensor | None
    drafts_paths: Tensor | None
    reset: bool
    records: int  # the ring's L
    pool_size: int
    pad_slot: int

    @property
    def requests(self) -> int:
        return len(self.slots)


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
    z: Tensor | None
    weight: Tensor  # [dim] or [heads, dim]
    bias: Tensor | None  # like weight
    out: Tensor
    eps: float
    silu: bool  # or else a sigmoid
    centered: bool  # LayerNorm, or else RMSNorm
    gate_first: bool  # the gate scales the norm's input, and not its output
