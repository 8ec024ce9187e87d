"""Turns the inputs g and beta into a log decay and a step size, in fp32, in the same way for every kernel."""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.portable.numerics import exp, sigmoid, softplus
from plait.core.portable.views import View, load, loose_view, view
from plait.delta.calls import DecodeCall, PrefillCall, VerifyCall

NORM_EPS = tl.constexpr(1e-6)
# exp(-20) is below fp32 rounding. Raising stronger decays to it keeps sums of them finite and precise.
STRONGEST_DECAY = tl.constexpr(-20.0)


class Gates(NamedTuple):
    g: View | None
    beta: View | None
    A_log: View | None
    dt_bias: View | None
    lower_bound: float | None
    sigmoid_scale: float | None
    raw: tl.constexpr
    per_channel: tl.constexpr


def is_per_channel(call: PrefillCall | DecodeCall | VerifyCall) -> bool:
    return call.g.dim() == call.v.dim()


def gates_of(call: PrefillCall | DecodeCall | VerifyCall) -> Gates:
    per_channel = is_per_channel(call)
    return Gates(
        view(call.g) if per_channel else loose_view(call.g),
        loose_view(call.beta),
        view(call.A_log),
        view(call.dt_bias),
        call.lower_bound,
        call.sigmoid_scale,
        tl.constexpr(call.raw_gate),
        tl.constexpr(per_channel),
    )


@triton.jit
def log_decay(gates: Gates, g: tl.tensor, head: tl.tensor, channels: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The log decay for values g read from `gates.g`. GDN ignores `channels` and their mask `inside`."""
    if gates.raw:
        if gates.dt_bias is not None:
            if gates.per_channel:
                g += load(gates.dt_bias, (head, channels), inside)
            else:
                g += load(gates.dt_bias, (head,), None)
        rate = 1.0
        if gates.A_log is not None:
            rate = exp(load(gates.A_log, (head,), None))
        if gates.lower_bound is None:
            g = -rate * softplus(g)
        else:
            g = gates.lower_bound * sigmoid(rate * g)
    return g


@triton.jit
def load_log_decay(
    gates: Gates, token: tl.tuple, head: tl.tensor, present: tl.tensor, channels: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if gates.per_channel:
        g = load(gates.g, token + (head, channels), present & inside)
    else:
        g = load(gates.g, token + (head,), present)
    return log_decay(gates, g, head, channels, inside)


@triton.jit
def unit(x: tl.tensor, NORMALIZE: tl.constexpr) -> tl.tensor:
    """Rows of q or k as the recurrence takes them."""
    if NORMALIZE:
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + NORM_EPS)
    return x


@triton.jit
def bounded(g: tl.tensor) -> tl.tensor:
    return tl.maximum(g, STRONGEST_DECAY, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def step_size(gates: Gates, beta: tl.tensor) -> tl.tensor:
    if gates.sigmoid_scale is not None:
        beta = gates.sigmoid_scale * sigmoid(beta)
    return beta
