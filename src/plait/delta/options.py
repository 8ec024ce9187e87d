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


class ReplayRing(NamedTuple):
    """ReplaySSM: the pool holds a checkpoint, and a ring of L records for each slot holds the steps since.

    d is [slots, value_heads, L, value_dim] and k is [slots, key_heads, L, key_dim], in any float dtype. g is fp32,
    [slots, value_heads, L] for GDN and [slots, value_heads, L, key_dim] for KDA. `cursor` [requests] counts each
    request's live records. A step appends one; or, if the cursor is L - 1 or `flush` [requests] is set, it writes the
    state to the pool and leaves the ring alone. The caller then moves the cursor on by one, or to 0 after a flush.
    """

    d: Tensor
    k: Tensor
    g: Tensor
    cursor: Tensor
    flush: Tensor | None = None


class Snapshot(NamedTuple):
    """Asks a prefill for each request's state after its first 64 * `chunk[request]` tokens, for a prefix cache.

    `states` [requests, value_heads, value_dim, key_dim] receives them. A negative `chunk` asks for none.
    """

    states: Tensor
    chunk: Tensor
