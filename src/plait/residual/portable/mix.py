"""Attention residuals in one pass: a program streams one token's rows through an online softmax.

The floor is nvb + 2 rows of traffic a token. The next rows are always in flight while the current ones are reduced.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.backend import is_batch_invariant
from plait.core.portable.launch import describe, follow_previous_kernel, kernel, padded, run
from plait.core.portable.numerics import exp, narrow, widen
from plait.core.portable.views import View, fetch, load, store, view, within
from plait.residual.calls import ResidualCall

_MAX_HIDDEN = 65536


@triton.jit
def _absorb(
    mix: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    HIDDEN: tl.constexpr,
) -> tl.tuple:
    """One step of the online softmax: `mix` sums exp(score - top) * row so far, and `total` the weights."""
    products, squares = tl.split(tl.sum(tl.join(rows * widen(weight), rows * rows), 1))
    scores = tl.where(live, products * tl.rsqrt(squares / HIDDEN + eps), -float("inf"))
    new_top = tl.maximum(top, tl.max(scores))
    shares, kept = exp(scores - new_top), exp(top - new_top)
    mix = mix * kept + tl.sum(rows * shares[:, None], 0, keep_dims=True)
    return mix, new_top, total * kept + tl.sum(shares)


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
    STAGES: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    columns, rows = tl.arange(0, BLOCK)[None, :], tl.arange(0, ROWS)
    inside = within(columns, HIDDEN)
    follow_previous_kernel()

    own = fetch(prefix, (token, columns), inside)
    if addend is not None:
        extra = fetch(addend, (token, columns), inside)
    weight = fetch(score_weight, (columns,), inside)
    mix, top, total = tl.zeros([1, BLOCK], tl.float32), -float("inf"), 0.0
    for first in tl.range(0, nvb, ROWS, num_stages=STAGES):
        live = first + rows < nvb
        frozen = load(bank, (token, (first + rows)[:, None], columns), live[:, None] & inside)
        mix, top, total = _absorb(mix, top, total, frozen, live, weight, eps, HIDDEN)

    if norm_weight is not None:
        gain = fetch(norm_weight, (columns,), inside)
    if addend is not None:
        own = narrow(widen(own) + widen(extra), own.dtype)
    mix, top, total = _absorb(mix, top, total, widen(own), True, weight, eps, HIDDEN)
    tl.debug_barrier()  # an output may be the prefix, and in a narrow row several warps read the same element
    if prefix_out is not None:
        store(prefix_out, (token, columns), own, inside)
    if write_prefix != 0:
        store(bank, (token, nvb, columns), own, inside)
    mix *= 1.0 / total
    if norm_weight is not None:
        mix *= tl.rsqrt(tl.sum(tl.sum(mix * mix, 1)) / HIDDEN + norm_eps) * widen(gain)
    store(out, (token, columns), mix, inside)


class Tiles(NamedTuple):
    rows: int
    warps: int
    stages: int


def choose_tiles(call: ResidualCall) -> Tiles:
    (tokens, hidden), gpu = call.prefix.shape, describe(call.prefix.device)
    block = padded(hidden)
    # With one token at most for a processor, latency rules. But rows and warps set the order of the sums.
    if tokens <= gpu.processors and block <= 8192 and not is_batch_invariant():
        rows, warps = 2, min(max(1, block // 512), 8)
    else:
        rows, warps = 1, min(max(1, block // 2048), 16)
    buffers = (gpu.shared_memory - 1024) // (rows * block * call.bank.element_size())
    return Tiles(rows, warps, 1 + min(2, buffers))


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
        STAGES=tiles.stages,
    )
