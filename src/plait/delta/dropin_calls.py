"""The checked arguments of the ops that have options for the drop-ins alone. The conventions are those of `calls`."""

from typing import Any, NamedTuple

from torch import Tensor

from plait.delta.calls import ConvCall, PrefillCall


class RecurrentCall(NamedTuple):
    q: Tensor  # q to `cu_seqlens` are as in PrefillCall. g and beta are raw
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    out: Tensor
    state: Tensor | None
    slots: Tensor | None
    cu_seqlens: Tensor | None
    snapshots: Tensor | None  # [rows, steps, value_heads, value_dim, key_dim]
    snapshot_rows: Tensor | None  # [requests]
    parents: Tensor | None  # [requests, drafts]
    ring_v: Tensor | None  # [slots, value_heads, L, value_dim]
    ring_k: Tensor | None  # [slots, key_heads, L, key_dim]
    ring_g: Tensor | None  # [slots, value_heads, L] or [slots, value_heads, L, key_dim]
    ring_beta: Tensor | None  # [slots, value_heads, L]
    A_log: Tensor
    dt_bias: Tensor
    lower_bound: float | None
    softplus_beta: float | None  # None for the usual gate
    softplus_threshold: float
    scale: float
    normalize_qk: bool
    update_state: bool

    @property
    def unwritten(self) -> tuple[str, ...]:
        return () if self.update_state else ("state",)

    def as_prefill(self) -> PrefillCall:
        """The prefill with the same requests and gates."""
        shared: dict[str, Any] = {name: getattr(self, name, None) for name in PrefillCall._fields}
        return PrefillCall(**shared)._replace(raw_gate=True, sigmoid_scale=1.0, pad_slot=-1, compute_padding=True)


class DraftConvCall(NamedTuple):
    x: Tensor  # x to `slots` are as in ConvCall, for a dense batch
    weight: Tensor
    bias: Tensor | None
    out: Tensor
    state: Tensor
    slots: Tensor | None
    accepted: Tensor | None  # [requests]
    windows: Tensor | None  # [rows, steps, channels, width - 1]
    window_rows: Tensor | None  # [requests]
    first_child: Tensor | None  # [requests, tokens], like the next two
    next_sibling: Tensor | None
    parents: Tensor | None
    silu: bool
    pad_slot: int

    def as_conv(self) -> ConvCall:
        """The convolution with the same requests."""
        shared: dict[str, Any] = {name: getattr(self, name, None) for name in ConvCall._fields}
        return ConvCall(**shared)
