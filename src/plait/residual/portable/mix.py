"""Attention residuals in one pass: a program streams one token's rows through an online softmax.

The floor is nvb + 2 rows of traffic a token. The next rows are always in flight while the current ones are reduced.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.portable.launch import describe, follow_previous_kernel, kernel, padded, run
from plait.core.portable.numerics import exp, narrow, widen
from plait.core.portable.views import View, fetch, load, store, view, within
from plait.residual.calls import ResidualCall

_MAX_HIDDEN = 65536


@triton.jit
def _scores(rows: tl.tensor, weight: tl.tensor, eps: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    products, squares = tl.split(tl.sum(tl.join(rows * weight, rows * rows), 1))
    return products * tl.rsqrt(squares / HIDDEN + eps)


@kernel
def _mix_kernel(
    prefix: View,
    bank: View,
    score_weight: View,
    norm_weight: View | None,
    addend: View | None,
    out: View,
    prefix_out: View | None,
    nvb: int,
    write_prefix: int,
    eps: float,
    norm_eps: float,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    columns, rows = tl.arange(0, BLOCK)[None, :], tl.arange(0, ROWS)
    inside = within(columns, HIDDEN)
    follow_previous_kernel()

    own = fetch(prefix, (token, columns), inside)
    coming = fetch(bank, (token, rows[:, None], columns), (rows < nvb)[:, None] & inside)
    weight = load(score_weight, (columns,), inside)
    if norm_weight is not None:
        gain = fetch(norm_weight, (columns,), inside)
    if addend is not None:
        own = narrow(widen(own) + load(addend, (token, columns), inside), own.dtype)
    mix = widen(own)
    top = tl.max(_scores(mix, weight, eps, HIDDEN))
    total = 1.0
    tl.debug_barrier()  # prefix_out may be the prefix, and in a narrow row several warps read the same element
    if prefix_out is not None:
        store(prefix_out, (token, columns), own, inside)
    if write_prefix != 0:
        store(bank, (token, nvb, columns), own, inside)

    for first in range(0, nvb, ROWS):
        current = widen(coming)
        later = first + ROWS + rows
        coming = fetch(bank, (token, later[:, None], columns), (later < nvb)[:, None] & inside)
        scores = tl.where(first + rows < nvb, _scores(current, weight, eps, HIDDEN), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores))
        shares, kept = exp(scores - new_top), exp(top - new_top)
        mix = mix * kept + tl.sum(current * shares[:, None], 0, keep_dims=True)
        total = total * kept + tl.sum(shares)
        top = new_top

    mix *= 1.0 / total
    if norm_weight is not None:
        mix *= tl.rsqrt(tl.sum(tl.sum(mix * mix, 1)) / HIDDEN + norm_eps) * widen(gain)
    store(out, (token, columns), mix, inside)


class Tiles(NamedTuple):
    rows: int
    warps: int


def choose_tiles(call: ResidualCall) -> Tiles:
    block = padded(call.prefix.shape[1])
    if call.prefix.shape[0] <= describe(call.prefix.device).processors and block <= 8192:
        return Tiles(min(padded(call.nvb), 4), max(1, block // 512))
    return Tiles(1, min(max(1, block // 1024), 16))


def why_not(call: ResidualCall) -> str | None:
    if call.prefix.shape[1] > _MAX_HIDDEN:
        return f"the hidden size {call.prefix.shape[1]} is above the kernel's {_MAX_HIDDEN}"
    return None


def launch(call: ResidualCall) -> None:
    tokens, hidden = call.prefix.shape
    tiles = choose_tiles(call)
    run(
        _mix_kernel,
        (tokens if hidden else 0,),
        call.prefix.device,
        view(call.prefix),
        view(call.bank),
        view(call.score_weight),
        view(call.norm_weight),
        view(call.addend),
        view(call.out),
        view(call.prefix_out),
        call.nvb,
        int(call.write_prefix),
        call.eps,
        call.norm_eps,
        HIDDEN=hidden,
        BLOCK=padded(hidden),
        ROWS=tiles.rows,
        num_warps=tiles.warps,
        num_stages=1,
    )
