"""The convolution before the recurrence and the gated norm after it, inside a decode or verify kernel."""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.portable.numerics import sigmoid
from plait.core.portable.views import View, load, pool_view, store, view
from plait.delta.calls import CommitCall, DecodeCall, VerifyCall
from plait.delta.portable.paths import parent_of

MAX_HISTORY = 16  # each input that a convolution keeps takes a register for each channel


class Convolution(NamedTuple):
    state: View | None
    q_weight: View | None
    k_weight: View | None
    v_weight: View | None
    bias: View | None
    width: tl.constexpr  # 0 if there is no convolution
    history: tl.constexpr
    silu: tl.constexpr
    key_channels: tl.constexpr


class OutputNorm(NamedTuple):
    z: View | None
    weight: View | None
    eps: float
    silu: tl.constexpr


def convolution_of(call: DecodeCall | VerifyCall) -> Convolution:
    if call.conv_state is None or call.conv_weight_q is None:
        return Convolution(None, None, None, None, None, *map(tl.constexpr, (0, 0, False, 0)))
    key_channels, width = call.conv_weight_q.shape
    weights = view(call.conv_weight_q), view(call.conv_weight_k), view(call.conv_weight_v)
    sizes = map(tl.constexpr, (width, call.conv_state.shape[2], call.conv_silu, key_channels))
    return Convolution(pool_view(call.conv_state), *weights, view(call.conv_bias), *sizes)


def norm_of(call: DecodeCall | VerifyCall) -> OutputNorm:
    return OutputNorm(view(call.norm_z), view(call.norm_weight), call.norm_eps, tl.constexpr(call.norm_silu))


def why_not_convolve(call: DecodeCall | VerifyCall | CommitCall) -> str | None:
    if call.conv_state is not None and call.conv_state.shape[2] > MAX_HISTORY:
        return f"a history of {call.conv_state.shape[2]} inputs is above the kernel's {MAX_HISTORY}"
    return None


@triton.jit
def among_all(conv: Convolution, PART: tl.constexpr, channels: tl.tensor) -> tl.tensor:
    """PART is 0 for q, 1 for k and 2 for v, and `channels` count from its start."""
    return PART * conv.key_channels + channels


@triton.jit
def weigh(conv: Convolution, PART: tl.constexpr, window: tl.tuple, channels: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The convolution's output. `window` ends in its inputs, oldest first."""
    total = 0.0
    if conv.bias is not None:
        total = load(conv.bias, (among_all(conv, PART, channels),), inside)
    for tap in tl.static_range(conv.width):
        total += load(conv[1 + PART], (channels, tap), inside) * window[len(window) - conv.width + tap]
    if conv.silu:
        total *= sigmoid(total)
    return total


@triton.jit
def convolve_token(
    conv: Convolution, PART: tl.constexpr, x: tl.tensor, slot: tl.tensor, channels: tl.tensor, inside: tl.tensor
) -> tl.tuple:
    """(x after the convolution, if there is one, and the window for `keep_window`)"""
    window: tl.tuple = ()
    if conv.width:
        for age in tl.static_range(conv.history):
            window += (load(conv.state, (slot, among_all(conv, PART, channels), age), inside),)
        window += (x,)
        x = weigh(conv, PART, window, channels, inside)
    return x, window


@triton.jit
def keep_window(
    conv: Convolution, PART: tl.constexpr, window: tl.tuple, slot: tl.tensor, channels: tl.tensor, inside: tl.tensor
) -> None:
    """Only once every thread that needs these channels has read them."""
    for age in tl.static_range(conv.history):
        store(conv.state, (slot, among_all(conv, PART, channels), age), window[age + 1], inside)


@triton.jit
def load_drafts(
    x: View,
    conv: Convolution,
    kept: View | None,
    PART: tl.constexpr,
    tree: tl.tuple,
    parents: View | None,
    draft: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,
    DIM: tl.constexpr,
    keeps: tl.tensor,
) -> tl.tensor:
    """One head of q, k or v, after a convolution over each draft's ancestors. `kept` receives its inputs."""
    request, slot, row, start, length = tree
    inside = columns < DIM
    present = (draft < length) & inside
    values = load(x, (row, start + draft, head, columns), present)
    if conv.width:
        channels = head * DIM + columns
        store(kept, (request, draft, among_all(conv, PART, channels)), values, present & keeps)
        window: tl.tuple = (values,)
        earlier = tl.where(draft < length, draft, 0)
        for _ in tl.static_range(conv.width - 1):
            earlier = parent_of(parents, request, earlier)
            past = load(
                conv.state, (slot, among_all(conv, PART, channels), conv.history + earlier), present & (earlier < 0)
            )
            window = (past + load(x, (row, start + earlier, head, columns), present & (earlier >= 0)),) + window
        values = tl.where(present, weigh(conv, PART, window, channels, inside), 0.0)
    return values


@triton.jit
def norm_gain(norm: OutputNorm, token: tl.tuple, rows: tl.tensor, in_v: tl.tensor, present: tl.tensor) -> tl.tensor:
    """What multiplies the normalised output. `token` indexes z up to its head."""
    z = load(norm.z, token + (rows,), in_v & present)
    gain = load(norm.weight, (rows,), in_v) * sigmoid(z)
    if norm.silu:
        gain *= z
    return gain


@triton.jit
def inverse_rms(norm: OutputNorm, squares: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(squares / V + norm.eps)
