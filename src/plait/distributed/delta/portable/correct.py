"""Adds to each piece's output the share of the state before it: O += R S^T.

It is bound by memory: it reads R and O, and writes O. A program takes one span of one head, or of some of its values.
"""

import triton.language as tl
from torch import bfloat16

from plait.core.portable.launch import ceil_div, follow_previous_kernel, kernel, padded, run
from plait.core.portable.numerics import dot, dot32, narrow, widen
from plait.core.portable.views import View, fetch, load, store, view
from plait.distributed.delta.calls import CorrectCall, Span

_SPAN_FIELDS = tl.constexpr(len(Span._fields))
_MAX_KEY_DIM = 256


@kernel
def share_kernel(
    out: View,
    readouts: View,
    states: View,
    spans: tl.tensor,
    slots: View,
    heads: int,
    V: tl.constexpr,
    K: tl.constexpr,
    BT: tl.constexpr,
    BV: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (V + BV - 1) // BV
    span, head = spans + tl.program_id(0) // TILES // heads * _SPAN_FIELDS, tl.program_id(0) // TILES % heads
    values, channels = tl.program_id(0) % TILES * BV + tl.arange(0, BV)[None, :], tl.arange(0, BK)
    follow_previous_kernel()

    row, start, length = tl.load(span), tl.load(span + 1), tl.load(span + 2).to(tl.int32)
    if fetch(slots, (tl.load(span + 3),), None) < 0:
        return
    state = load(states, (tl.load(span + 4), head, values, channels[:, None]), (values < V) & (channels[:, None] < K))
    if readouts.base.dtype.element_ty == tl.bfloat16:
        state = narrow(state, tl.bfloat16)
    for offset in range(0, length, BT):
        steps = offset + tl.arange(0, BT)[:, None]
        cells, inside = (row, start + steps, head, values), (steps < length) & (values < V)
        total = load(out, cells, inside)
        readout = fetch(readouts, (row, start + steps, head, channels[None, :]), (steps < length) & (channels < K))
        if readout.dtype == tl.float16:  # whose range a state may pass
            total = dot32(widen(readout), state, total, "tf32")
        else:
            total = dot(readout, state, total)
        store(out, cells, total, inside)


def why_not(call: CorrectCall) -> str | None:
    if call.states.shape[3] > _MAX_KEY_DIM:
        return f"the key size {call.states.shape[3]} is above the kernel's {_MAX_KEY_DIM}"
    return None


def launch(call: CorrectCall) -> None:
    _, heads, value_dim, key_dim = call.states.shape
    block_k, is_narrow = padded(key_dim, 16), call.out.dtype == bfloat16
    # The state's tile has at most 32 KB, so that several blocks share a processor and hide each other's loads.
    block_v = min(padded(value_dim, 16), 128, (16384 if is_narrow else 8192) // block_k)
    run(
        share_kernel,
        (len(call.spans) * heads * ceil_div(value_dim, block_v),),
        call.out.device,
        view(call.out),
        view(call.readouts),
        view(call.states),
        call.spans,
        view(call.slots),
        heads,
        V=value_dim,
        K=key_dim,
        BT=64 if is_narrow else 16,
        BV=block_v,
        BK=block_k,
        num_warps=4,
        num_stages=1,
    )
