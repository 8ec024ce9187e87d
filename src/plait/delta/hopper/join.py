"""Joins the pieces of a split request, exactly, whatever its gates.

Both what a piece outputs and the state after it are affine in the state S before it:

    O = O0 + R S^T        S' = S M + B

A run from zero gives O0 and B. A run from the identity, with zero values, gives the readout R and the transition M.
`chain_kernel` finds every S from them, and `correct_kernel` adds R S^T to the output. It leaves out the tokens
at which the transition so far is negligible, which spares much of its memory traffic on heads that forget.
"""

from typing import NamedTuple, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.core.portable.launch import Launch, ceil_div, follow_previous_kernel, kernel
from plait.core.portable.views import View, at, fetch, load, pool_view, store, view
from plait.delta.hopper.plan import CARRIES, FROM_ZERO, START, TRANSITION, read_run
from plait.delta.hopper.stages import ROWS, D

_CHAIN_ROWS = 16
_CORRECTED_TOKENS = 512
NEGLIGIBLE = tl.constexpr(2.0**-30)  # under the exp(-20) to which one token's decay is raised
REACH_STEP = tl.constexpr(256)  # tokens between two looks at a transition


class Pieces(NamedTuple):
    """What the runs leave for the later pieces of a batch."""

    carries: View  # [pieces * CARRIES, heads, V, K] in fp32
    readouts: View  # [pieces, span, heads, K]
    reaches: tl.tensor  # [pieces, heads, 2]: over how many tokens each half of the state before a piece matters


def allocate_pieces(out: Tensor, count: int, span: int, corrected: bool) -> Pieces:
    heads, dim = out.shape[2:]
    readouts = out.new_empty(count if corrected else 0, span, heads, dim)
    return Pieces(
        pool_view(out.new_empty(count * CARRIES.value, heads, dim, dim, dtype=torch.float32)),
        cast(View, view(readouts)),
        out.new_empty(count, heads, dim // ROWS.value, dtype=torch.int32),
    )


@triton.jit
def pack_transition(x: tl.tensor) -> tl.tensor:
    """Turns each fp32 number into two of bf16 that add up to it, so that tensor cores can read M as it is stored."""
    most = x.to(tl.int32, bitcast=True) & -(1 << 16)
    rest = (x - most.to(tl.float32, bitcast=True)).to(tl.bfloat16).to(tl.uint16, bitcast=True)
    return (most | rest.to(tl.int32)).to(tl.float32, bitcast=True)


@kernel
def chain_kernel(
    table: tl.tensor, carries: View, pool: View | None, heads: int, K: tl.constexpr, TILE: tl.constexpr
) -> None:
    """A program takes some rows of one head's state from a request's second piece to its end."""
    TILES: tl.constexpr = K // TILE
    second, head = tl.program_id(0) // TILES // heads, tl.program_id(0) // TILES % heads
    cells = (head, tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, K)[None, :])
    halves = tl.arange(0, K)[:, None] * 2 * K + tl.arange(0, 2 * K)[None, :]
    follow_previous_kernel()

    run = read_run(table, 2 * second)
    if (run.length < 0) | (run.joined <= 0):
        return
    state = load(carries, (second * CARRIES + START,) + cells, None)
    for piece in tl.range(second, second + run.joined, num_stages=4):
        added = load(carries, (piece * CARRIES + FROM_ZERO,) + cells, None)
        transition = tl.load(
            at(carries, (piece * CARRIES + TRANSITION, head)).to(tl.pointer_type(tl.bfloat16)) + halves
        )
        store(carries, (piece * CARRIES + START,) + cells, state, None)
        most = state.to(tl.bfloat16)
        parts = tl.dot(most, transition, tl.dot((state - most.to(tl.float32)).to(tl.bfloat16), transition))
        state = added + tl.sum(parts.reshape(TILE, K, 2), 2)
    if run.written == 0:  # the last piece has only its rerun
        store(carries, ((second + run.joined) * CARRIES + START,) + cells, state, None)
    elif pool is not None:
        store(pool, (run.final_slot,) + cells, state, run.final_slot >= 0)


@kernel
def correct_kernel(
    table: tl.tensor,
    pieces: Pieces,
    out: View,
    heads: int,
    span: int,
    K: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes TOKENS tokens of one head. The end of a piece goes first, since the cache may still hold it."""
    head, parts = tl.program_id(0) % heads, tl.cdiv(span, TOKENS)
    piece, first = tl.program_id(0) // heads // parts, (parts - 1 - tl.program_id(0) // heads % parts) * TOKENS
    channels = tl.arange(0, K)

    # The chain lets this kernel start once the runs are done, and a request's second piece needs no more than that.
    # The last program waits in any case, or the next kernel could overtake the chain.
    run = read_run(table, 2 * piece)
    reach = tl.max(tl.load(pieces.reaches + (piece * heads + head) * 2 + tl.arange(0, 2)))
    end = tl.minimum(tl.minimum(run.length, reach), first + TOKENS)
    if ((run.joined <= 0) & (first < end)) | (tl.program_id(0) == tl.num_programs(0) - 1):
        follow_previous_kernel()
    if first >= end:
        return
    state = load(pieces.carries, (piece * CARRIES + START, head, channels[None, :], channels[:, None]), None).to(
        tl.bfloat16
    )
    for offset in tl.range(first, end, TILE, num_stages=3):
        token = offset + tl.arange(0, TILE)[:, None]
        cells, present = (run.row, run.start + token, head, channels[None, :]), token < run.length
        readout = fetch(pieces.readouts, (piece, token, head, channels[None, :]), present).to(tl.bfloat16)
        store(out, cells, load(out, cells, present) + tl.dot(readout, state), present)


def chain_launch(table: Tensor, carries: View, pool: View | None, later_pieces: int, heads: int) -> Launch:
    blocks, options = later_pieces * heads * D.value // _CHAIN_ROWS, {"K": D.value, "TILE": _CHAIN_ROWS, "num_warps": 8}
    return Launch(chain_kernel, blocks, (table, carries, pool, heads), options)


def correct_launch(table: Tensor, pieces: Pieces, out: View | None, later_pieces: int, heads: int, span: int) -> Launch:
    blocks = later_pieces * heads * ceil_div(span, _CORRECTED_TOKENS)
    options = {"K": D.value, "TOKENS": _CORRECTED_TOKENS, "TILE": 128, "num_warps": 8}
    return Launch(correct_kernel, blocks, (table, pieces, out, heads, span), options)
