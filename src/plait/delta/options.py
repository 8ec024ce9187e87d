"""Arguments of the delta rule that travel together."""

from typing import Literal, NamedTuple

from torch import Tensor

BetaGate = Literal["sigmoid", "double_sigmoid"]  # beta is raw, and becomes sigmoid(beta) or twice that


class Gate(NamedTuple):
    """Says that g is a raw projection, and how it becomes a log decay. With x = g + dt_bias:

        -exp(A_log) * softplus(x)                 without a lower bound
        lower_bound * sigmoid(exp(A_log) * x)     with one, which is negative

    A_log is [value_heads]. dt_bias is [value_heads] for GDN, and [value_heads, key_dim] or flat for KDA.
    Either may be None, for zeros.
    """

    A_log: Tensor | None
    dt_bias: Tensor | None = None
    lower_bound: float | None = None


class Conv(NamedTuple):
    """Says that q, k and v have yet to pass through `causal_conv`. Its channels are all of q, then k, then v.

    `weight` is [channels, width], or three such tensors, for q, k and v. `state` is [slots, channels, history], with
    the slots of the delta rule's pool. `bias` is [channels].
    """

    weight: Tensor | tuple[Tensor, Tensor, Tensor]
    state: Tensor
    bias: Tensor | None = None
    activation: Literal["silu"] | None = "silu"


class Norm(NamedTuple):
    """Passes the output through `gated_norm`. z is shaped like v, and `weight` is [value_dim]."""

    z: Tensor
    weight: Tensor
    eps: float = 1e-6
    activation: Literal["silu", "sigmoid"] = "silu"


class ReplayRing(NamedTuple):
    """ReplaySSM: the pool holds a checkpoint, and a ring of L records for each slot holds the steps since.

    d is [slots, value_heads, L, value_dim] and k is [slots, key_heads, L, key_dim], in any float dtype. g is fp32,
    [slots, value_heads, L] for GDN and [slots, value_heads, L, key_dim] for KDA. `cursor` counts the live records, at
    most L - 1. It is [slots], or [requests] if `per_request`, and all layers can share it. New steps are appended; or,
    if they do not fit or `flush` [requests] is set, the state is written to the pool and the ring is left alone.
    Only `replay_advance` and `replay_reset` move the cursor.
    """

    d: Tensor
    k: Tensor
    g: Tensor
    cursor: Tensor
    flush: Tensor | None = None
    per_request: bool = False


class Drafts(NamedTuple):
    """What `delta_verify` leaves for `delta_commit`. Entries of absent drafts may hold anything, but for `paths`."""

    d: Tensor  # d, k and g are as in a ring, in fp32, with a row for each request and a record for each draft
    k: Tensor
    g: Tensor
    paths: Tensor  # [requests, drafts]. Bit j is set if draft j is this one or an ancestor. 0 for an absent draft
    x: Tensor | None  # [requests, drafts, channels], the convolution's inputs


class Snapshot(NamedTuple):
    """Asks a prefill for each request's state after its first 64 * `chunk[request]` tokens, for a prefix cache.

    `states` [requests, value_heads, value_dim, key_dim] receives them. A negative `chunk` asks for none.
    """

    states: Tensor
    chunk: Tensor
