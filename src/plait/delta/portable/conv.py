"""Depthwise causal convolution. A program takes a tile of tokens and channels of one request.

Only a request's first tile reads the state, so that tile also writes the new one and nothing races.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.portable.launch import ceil_div, describe, follow_previous_kernel, kernel, padded, run
from plait.core.portable.numerics import sigmoid, widen
from plait.core.portable.ragged import count_requests, count_tiles, find_tile
from plait.core.portable.views import View, fetch, load, store, view
from plait.delta.calls import ConvCall
from plait.delta.portable.slots import filler, find_slot, resumes

_MAX_HISTORY = 64
_SLIDING_WIDTH = 4  # wider windows would not fit in registers


@triton.jit
def _convolve(
    x: View,
    weight: View,
    bias: View | None,
    pool: View | None,
    source: tl.tuple,
    slot: tl.tensor,
    remembered: tl.tensor,
    WIDTH: tl.constexpr,
    HISTORY: tl.constexpr,
    SILU: tl.constexpr,
) -> tl.tensor:
    row, start, steps, channels, inside, present = source
    total = tl.zeros(present.shape, tl.float32)
    if bias is not None:
        total += load(bias, (channels,), inside)
    for back in tl.static_range(WIDTH - 1, -1, -1):
        # x is loaded last, because Triton computes in the layout of the last load.
        tap = load(weight, (channels, WIDTH - 1 - back), inside)
        if pool is not None:
            history = load(pool, (slot, channels, HISTORY + steps - back), remembered & (steps < back))
        earlier = load(x, (row, start + steps - back, channels), present & (steps >= back))
        if pool is not None:
            earlier += history
        total += tap * earlier
    if SILU:
        total *= sigmoid(total)
    return total


@triton.jit
def _slide(
    x: View,
    weight: View,
    bias: View | None,
    out: View,
    source: tl.tuple,
    done: tl.tensor,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    """The sums of `_convolve`, on strips of tokens. Each input is loaded and widened once, not WIDTH times."""
    row, start, firsts, channels, inside, length = source
    inputs: tl.tuple = ()
    taps: tl.tuple = ()
    shift = tl.zeros((firsts + channels).shape, tl.float32)
    if bias is not None:
        shift += load(bias, (channels,), inside)
    for tap in tl.static_range(WIDTH):
        taps += (load(weight, (channels, tap), inside),)
    for place in tl.static_range(1 - WIDTH, STRIP):  # all before the first store, so that all are in flight at once
        steps = firsts + place
        inputs += (fetch(x, (row, start + steps, channels), (steps >= 0) & (steps < length) & inside),)
    for place in tl.static_range(STRIP):
        total, steps = shift, firsts + place
        for tap in tl.static_range(WIDTH):
            total += taps[tap] * widen(inputs[place + tap])
        if SILU:
            total *= sigmoid(total)
        store(out, (row, start + steps, channels), total, (steps >= done) & (steps < length) & inside)


@kernel
def _conv_kernel(
    x: View,
    weight: View,
    bias: View | None,
    out: View,
    pool: View | None,
    slots: View | None,
    has_state: View | None,
    cu_seqlens: View | None,
    requests: int,
    tokens: int,
    pool_size: int,
    pad_slot: int,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    HISTORY: tl.constexpr,
    SILU: tl.constexpr,
    BT: tl.constexpr,
    BC: tl.constexpr,
    BH: tl.constexpr,
    STRIP: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (CHANNELS + BC - 1) // BC
    channels = tl.program_id(0) % TILES * BC + tl.arange(0, BC)[None, :]
    inside = channels < CHANNELS
    follow_previous_kernel()

    request, real, row, start, length, valid, offset = find_tile(
        cu_seqlens, tl.program_id(0) // TILES, requests, tokens, BT, 1
    )
    if offset >= length:
        return
    steps = offset + tl.arange(0, BT)[:, None]
    present = (steps < length) & inside
    slot, padding, owned = request, False, False
    if real:
        found, padding, owned = find_slot(slots, request, pool_size, pad_slot)
        slot = found.to(tl.int32)
    if not (owned & valid):
        blank = tl.zeros([BT, BC], tl.float32) + filler((not real) | (padding & valid))
        store(out, (row, start + steps, channels), blank, present)
        return

    remembered = inside & resumes(has_state, request)
    done = 0
    if pool is not None and HISTORY > 0 and offset == 0:
        # Only these tokens see the state. Reading it for the whole tile would double every program's registers.
        done, opening = min(BT, BH), tl.arange(0, min(BT, BH))[:, None]
        in_opening = (opening < length) & inside
        first_tokens = (row, start, opening, channels, inside, in_opening)
        places = tl.arange(0, BH)[:, None]
        step, kept = length - HISTORY + places, (places < HISTORY) & inside
        old = load(pool, (slot, channels, HISTORY + step), kept & remembered & (step < 0))
        latest = load(x, (row, start + step, channels), kept & (step >= 0))
        first_totals = _convolve(x, weight, bias, pool, first_tokens, slot, remembered, WIDTH, HISTORY, SILU)
        store(out, (row, start + opening, channels), first_totals, in_opening)  # after all loads, so that they overlap
        tl.debug_barrier()  # every thread has read the old state
        store(pool, (slot, channels, places), tl.where(step < 0, old, latest), kept)
    if done < tl.minimum(BT, length):
        if STRIP > 1:
            firsts = offset + STRIP * tl.arange(0, BT // STRIP)[:, None]
            _slide(x, weight, bias, out, (row, start, firsts, channels, inside, length), done, WIDTH, SILU, STRIP)
        else:
            source = (row, start, steps, channels, inside, present)
            total = _convolve(x, weight, bias, None, source, slot, remembered, WIDTH, HISTORY, SILU)
            store(out, (row, start + steps, channels), total, present & (steps >= done))


class Tiles(NamedTuple):
    tokens: int
    channels: int
    warps: int
    strip: int = 1  # tokens that a thread takes one after another


def choose_tiles(call: ConvCall) -> Tiles:
    if call.cu_seqlens is None and call.x.shape[1] == 1:
        few = call.x.numel() <= 512 * describe(call.x.device).processors  # then a channel to a thread ends soonest
        return Tiles(1, 128 if few else 256, 4)
    if call.weight.shape[1] <= _SLIDING_WIDTH and call.x.stride(2) == call.out.stride(2) == 1:
        return Tiles(32, 128, 2, strip=16)  # 8192 tokens of 8192 channels: 80 us on an H200, against 109 without strips
    return Tiles(padded(call.weight.shape[1] - 1, 32), 128, 4)


def _history(call: ConvCall) -> int:
    return 0 if call.state is None else call.state.shape[2]


def why_not(call: ConvCall) -> str | None:
    history = max(_history(call), call.weight.shape[1] - 1)
    if history > _MAX_HISTORY:
        return f"a history of {history} inputs is above the kernel's {_MAX_HISTORY}"
    return None


def launch(call: ConvCall) -> None:
    _, tokens, channels = call.x.shape
    tiles = choose_tiles(call)
    run(
        _conv_kernel,
        (count_tiles(call.cu_seqlens, call.x, tiles.tokens) * ceil_div(channels, tiles.channels),),
        call.x.device,
        view(call.x),
        view(call.weight),
        view(call.bias),
        view(call.out),
        view(call.state),
        view(call.slots),
        view(call.has_state),
        view(call.cu_seqlens),
        count_requests(call.cu_seqlens, call.x),
        tokens,
        0 if call.state is None else call.state.shape[0],
        call.pad_slot,
        CHANNELS=channels,
        WIDTH=call.weight.shape[1],
        HISTORY=_history(call),
        SILU=call.silu,
        BT=tiles.tokens,
        BC=tiles.channels,
        BH=padded(_history(call)),
        STRIP=tiles.strip,
        num_warps=tiles.warps,
    )
