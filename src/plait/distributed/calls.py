"""The arguments of the distributed functions, flattened for their ops and not yet checked.

`group` is a process group's name, `sharding` a Sharding's handle, and `turn` is `opaque.TURN`.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class PositionsCall(NamedTuple):
    sharding: Tensor
    device: torch.device
    tokens: int


class ShardCall(NamedTuple):
    x: Tensor
    dim: int
    tokens: int  # of the result
    sharding: Tensor


class UnshardCall(NamedTuple):
    x: Tensor
    dim: int
    tokens: int
    sharding: Tensor
    turn: Tensor


class RingCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor | None
    sinks: Tensor | None
    qv: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    causal: bool
    left: int | None
    right: int | None
    chunk: int | None
    scale: float | None
    softcap: float | None
    group: str | None
    sharding: Tensor | None
    turn: Tensor


class ConvCall(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    state: Tensor | None
    slots: Tensor | None
    has_state: Tensor | None
    activation: str | None
    pad_slot: int
    group: str | None
    sharding: Tensor | None
    turn: Tensor


class PrefillCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    out: Tensor
    state: Tensor | None
    slots: Tensor | None
    has_state: Tensor | None
    raw_gate: bool
    A_log: Tensor | None
    dt_bias: Tensor | None
    lower_bound: float | None
    beta_gate: str | None
    scale: float | None
    pad_slot: int
    normalize_qk: bool
    compute_padding: bool
    update_state: bool
    group: str | None
    sharding: Tensor | None
    turn: Tensor

    @property
    def unwritten(self) -> tuple[str, ...]:
        return () if self.update_state else ("state",)


class MixCall(NamedTuple):
    x: Tensor  # `partial`, or `prefix`
    bank: Tensor
    score_weight: Tensor
    norm_weight: Tensor | None
    addend: Tensor | None
    out: Tensor
    prefix_out: Tensor | None
    nvb: int
    eps: float
    norm_eps: float | None
    write_prefix: bool
    peer_buffers: bool | None
    group: str | None
    turn: Tensor

    @property
    def unwritten(self) -> tuple[str, ...]:
        return () if self.write_prefix else ("bank",)
