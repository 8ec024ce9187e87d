"""The convolution over a step's drafts. A program takes some channels of one request through its tokens.

The taps and the history stay in registers. A chain slides its window there too. In a tree every program works out the
parents for itself, and reads a token's ancestors again, from L1.
"""

import triton
import triton.language as tl

from plait.core.portable.launch import ceil_div, follow_previous_kernel, kernel, padded, run
from plait.core.portable.numerics import sigmoid, widen
from plait.core.portable.views import View, at, fetch, load, loose_view, store, view
from plait.delta.dropin_calls import DraftConvCall
from plait.delta.portable.slots import filler, find_slot

_MAX_WIDTH = 16
_MAX_TREE = 1024
_WARPS = 4


@triton.jit
def _entry(table: tl.tensor, draft: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, table.shape[0]) == draft, table, 0))


@triton.jit
def _find_parents(children: tl.tensor, siblings: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """(each draft's parent, whether every link leads to a later draft)"""
    drafts = tl.arange(0, children.shape[0])
    faults = ((children >= 0) & (children <= drafts)) | ((siblings >= 0) & (siblings <= drafts))
    faults |= tl.maximum(children, siblings) >= tokens
    children, siblings = tl.maximum(children, -1).to(tl.int32), tl.maximum(siblings, -1).to(tl.int32)
    parents = tl.zeros(children.shape, tl.int32)
    for draft in range(tokens - 1):
        parents = tl.where(drafts == _entry(children, draft), draft, parents)
        parents = tl.where(drafts == _entry(siblings, draft), _entry(parents, draft), parents)
    return parents, tl.max((faults & (drafts < tokens)).to(tl.int32)) == 0


@triton.jit
def _ancestors(x: View, source: tl.tuple, history: tl.tuple, parents: tl.tensor, draft: tl.tensor) -> tl.tuple:
    """The inputs before a draft, oldest first, after a placeholder like the history's."""
    request, channels, inside = source
    before: tl.tuple = ()
    for back in tl.static_range(1, len(history)):
        draft = tl.where(draft > 0, _entry(parents, draft), draft - 1)  # -1 is the history's newest input
        earlier = load(x, (request, draft, channels), inside & (draft >= 0))
        for age in tl.static_range(1, back + 1):
            earlier = tl.where(draft == -age, history[len(history) - age], earlier)
        before = (earlier,) + before
    return (history[0],) + before


@kernel
def _draft_conv_kernel(
    x: View,
    weight: View,
    bias: View | None,
    out: View,
    pool: View,
    slots: View | None,
    accepted: View | None,
    windows: View | None,
    window_rows: View | None,
    first_child: View | None,
    next_sibling: View | None,
    parents_out: View | None,
    tokens: int,
    pool_size: int,
    pad_slot: int,
    buffer_rows: int,
    history_size: int,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    BC: tl.constexpr,
    RUN: tl.constexpr,
    DRAFTS: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (CHANNELS + BC - 1) // BC
    request, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    channels = tl.max_contiguous(tile * BC + tl.arange(0, BC), RUN)
    inside = channels < CHANNELS if CHANNELS % BC else tl.full([BC], 1, tl.int1)
    follow_previous_kernel()

    slot, padding, sound = find_slot(slots, request, pool_size, pad_slot)
    oldest, dropped = 0, tokens  # where the history starts, and how many of its and x's inputs the slot does not keep
    if accepted is not None:
        oldest, dropped = fetch(accepted, (request,), None) - 1, 1
        sound &= (oldest >= 0) & (oldest <= history_size - (WIDTH - 1))
    if windows is not None:
        buffer_row, unstored, stored = find_slot(window_rows, request, buffer_rows, -1)
        sound &= unstored | stored
    if first_child is not None:
        drafts = tl.arange(0, DRAFTS)
        children = fetch(first_child, (request, drafts), drafts < tokens)
        siblings = fetch(next_sibling, (request, drafts), drafts < tokens)
    ahead, offset = fetch(x, (request, 0, channels), inside), tl.zeros([BC], tl.float32)
    taps: tl.tuple = ()
    history: tl.tuple = (offset,)  # it starts with a placeholder, which the first token pushes out of the window
    if bias is not None:
        offset = load(bias, (channels,), inside)
    for place in tl.static_range(WIDTH):
        taps += (load(weight, (channels, place), inside),)
    for place in tl.static_range(WIDTH - 1):
        history += (load(pool, (slot, channels, oldest + place), inside & sound),)
    if first_child is not None:
        parents, linked = _find_parents(children, siblings, tokens)
        sound &= linked
        if parents_out is not None:
            tl.store(at(parents_out, (request, drafts)), parents, sound & (tile == 0) & (drafts < tokens))
    if sound == 0:
        for token in range(tokens):
            store(out, (request, token, channels), tl.zeros([BC], tl.float32) + filler(padding), inside)
        return

    tl.debug_barrier()  # every thread has read the old state
    for place in tl.static_range(WIDTH - 1):
        store(pool, (slot, channels, place - dropped), history[place + 1], inside & (place >= dropped))
    window = history
    for token in range(tokens):
        newest = widen(ahead)
        ahead = fetch(x, (request, token + 1, channels), inside & (token + 1 < tokens))
        if first_child is not None:
            window = _ancestors(x, (request, channels, inside), history, parents, token)
        window = window[1:] + (newest,)
        total = offset
        for tap in tl.static_range(WIDTH):
            total += taps[tap] * window[tap]
        if SILU:
            total *= sigmoid(total)
        store(out, (request, token, channels), total, inside)
        if windows is not None:
            for tap in tl.static_range(1, WIDTH):
                store(windows, (buffer_row, token, channels, tap - 1), window[tap], inside & stored)
        kept_at = WIDTH - 1 + token - dropped
        store(pool, (slot, channels, kept_at), newest, inside & (kept_at >= 0))


def why_not(call: DraftConvCall) -> str | None:
    if call.weight.shape[1] > _MAX_WIDTH:
        return f"a width of {call.weight.shape[1]} is above the kernel's {_MAX_WIDTH}"
    if call.first_child is not None and call.x.shape[1] > _MAX_TREE:
        return f"a tree of {call.x.shape[1]} drafts is above the kernel's {_MAX_TREE}"
    return None


def launch(call: DraftConvCall) -> None:
    requests, tokens, channels = call.x.shape
    # A thread takes adjacent channels only if they are adjacent in all that it stores, or each store changes layout.
    adjacent = all(x is None or x.stride(axis) == 1 for x, axis in ((call.out, 2), (call.state, 1), (call.windows, 2)))
    block = _WARPS * 32 * 2
    run(
        _draft_conv_kernel,
        (requests * ceil_div(channels, block) if tokens else 0,),
        call.x.device,
        view(call.x),
        view(call.weight),
        view(call.bias),
        view(call.out),
        view(call.state),
        view(call.slots),
        view(call.accepted),
        view(call.windows),
        view(call.window_rows),
        loose_view(call.first_child),
        loose_view(call.next_sibling),
        loose_view(call.parents),
        tokens,
        call.state.shape[0],
        call.pad_slot,
        0 if call.windows is None else call.windows.shape[0],
        call.state.shape[2],
        CHANNELS=channels,
        WIDTH=call.weight.shape[1],
        SILU=call.silu,
        BC=block,
        RUN=2 if adjacent else 1,
        DRAFTS=1 if call.first_child is None else padded(tokens, 32),
        num_warps=_WARPS,
        num_stages=1,
    )
