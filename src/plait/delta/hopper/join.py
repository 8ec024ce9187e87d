"""Joins the pieces of a split request, exactly, whatever its gates.

Both what a piece outputs and the state after it are affine in the state S before it:

    O = O0 + R S^T        S' = S M + B

A run from zero gives O0 and B. A run from the identity, with zero values, gives the readout R and the transition M.
`chain_kernel` finds every S from them, and `correct_kernel` adds R S^T to the output. It stops where the rest of R is
negligible, which spares much of its memory traffic on heads that forget.
"""

from typing import NamedTuple, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.core.portable.launch import Launch, ceil_div, follow_previous_kernel, kernel
from plait.core.portable.views import View, at, fetch, load, pool_view, store, view
from plait.delta.hopper.plan import CARRIES, FIELDS, FROM_ZERO, START, TRANSITION, read_run
from plait.delta.hopper.stages import ROWS, D

_CHAIN_ROWS = tl.constexpr(16)
_CORRECTED_TOKENS = 256  # by one program, at most


class Pieces(NamedTuple):
    """What the runs leave for the later pieces of a batch."""

    carries: View  # [pieces * CARRIES, heads, V, K] in fp32
    readouts: View  # [pieces, span, heads, K]
    reaches: tl.tensor  # [pieces, heads, 2]: over how many tokens each half of the state before a piece matters


def allocate_pieces(out: Tensor, count: int, span: int, corrected: bool) -> Pieces:
    heads, dim = out.shape[2:]
    readouts = out.new_empty(count if corrected else 0, heads, span, dim).transpose(1, 2)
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


@triton.jit
def _progress(table: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """Points at `Run.progress` of a later piece."""
    return table + (2 * piece.to(tl.int64) + 1) * FIELDS - 1


@triton.jit
def _report(counter: tl.tensor) -> None:
    """Counts a program, once all that it has stored is visible. Triton pipelines no loop with its own barrier."""
    ASM: tl.constexpr = """{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; bar.sync 0;
        @p red.release.gpu.global.add.s32 [$1], 1; }"""
    tl.inline_asm_elementwise(ASM, "=&r,l,~{memory}", [counter], tl.int32, is_pure=False, pack=1)


@kernel
def chain_kernel(
    table: tl.tensor,
    carries: View,
    pool: View | None,
    first_entry: int,
    step: int,
    heads: int,
    K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes some rows of one head's state from a request's second piece to its end.

    It finds that piece through an entry's `last_carry`, which names it in the runs of both that piece and the first.
    """
    TILES: tl.constexpr = K // TILE
    candidate, head = tl.program_id(0) // TILES // heads, tl.program_id(0) // TILES % heads
    cells = (head, tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, K)[None, :])
    halves = tl.arange(0, K)[:, None] * 2 * K + tl.arange(0, 2 * K)[None, :]

    # The runs only let this kernel start once they have waited for the table.
    given = read_run(table, first_entry + candidate * step)
    second = tl.maximum(given.last_carry, 0) // CARRIES
    run = read_run(table, 2 * second)
    follow_previous_kernel()
    if (given.length < 0) | (given.last_carry < 0) | (run.joined <= 0):
        return
    state = load(carries, (second * CARRIES + START,) + cells, None)
    for piece in tl.range(second, second + run.joined, num_stages=2):
        added = load(carries, (piece * CARRIES + FROM_ZERO,) + cells, None)
        transition = tl.load(
            at(carries, (piece * CARRIES + TRANSITION, head)).to(tl.pointer_type(tl.bfloat16)) + halves
        )
        store(carries, (piece * CARRIES + START,) + cells, state, None)
        _report(_progress(table, piece))
        most = state.to(tl.bfloat16)
        parts = tl.dot(most, transition, tl.dot((state - most.to(tl.float32)).to(tl.bfloat16), transition))
        state = added + tl.sum(parts.reshape(TILE, K, 2), 2)
    if run.written == 0:  # the last piece has only its rerun
        store(carries, ((second + run.joined) * CARRIES + START,) + cells, state, None)
    elif pool is not None:
        store(pool, (run.final_slot,) + cells, state, run.final_slot >= 0)


@kernel
def correct_kernel(
    table: tl.tensor, pieces: Pieces, out: View, heads: int, parts: int, K: tl.constexpr, TILE: tl.constexpr
) -> None:
    """`parts` programs take turns at one head of a piece, from its end back, since the cache may still hold that."""
    head, part, piece = tl.program_id(0) % heads, tl.program_id(0) // heads % parts, tl.program_id(0) // heads // parts
    channels = tl.arange(0, K)[None, :]

    # The chain lets this kernel start once the runs are done, and a request's second piece needs no more than that.
    # The last program waits in any case, or the next kernel could overtake the chain.
    run = read_run(table, 2 * piece)
    reach = tl.max(tl.load(pieces.reaches + (piece * heads + head) * 2 + tl.arange(0, 2)))
    tiles = tl.cdiv(tl.minimum(run.length, reach), TILE)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        follow_previous_kernel()
    if (run.length <= 0) | (part >= tiles):
        return
    if run.joined <= 0:
        while tl.atomic_add(_progress(table, piece), 0, sem="acquire") < heads * (K // _CHAIN_ROWS):
            pass
    transposed = (piece * CARRIES + START, head, channels, tl.arange(0, K)[:, None])
    state = load(pieces.carries, transposed, None).to(tl.bfloat16)
    for later in tl.range(part, tiles, parts, num_stages=3):
        token = (tiles - 1 - later) * TILE + tl.arange(0, TILE)[:, None]
        cells, present = at(out, (run.row, run.start + token, head, channels)), token < run.length
        readout = fetch(pieces.readouts, (piece, token, head, channels), present).to(tl.bfloat16)
        # Each cell gets one addition, so the bits repeat. The cache does it, which spares loading the output.
        tl.atomic_add(cells, tl.dot(readout, state).to(cells.dtype.element_ty), present, sem="relaxed")


def chain_launch(table: Tensor, carries: View, pool: View | None, later_pieces: int, heads: int) -> Launch:
    """Looks among the requests or the later pieces, whichever are fewer: even an idle program takes up a processor."""
    requests = len(table) - 2 * later_pieces
    count, first_entry, step = min((requests, 2 * later_pieces, 1), (later_pieces, 0, 2))
    arguments = (table, carries, pool, first_entry, step, heads)
    options = {"K": D.value, "TILE": _CHAIN_ROWS.value, "num_warps": 8}
    return Launch(chain_kernel, count * heads * D.value // _CHAIN_ROWS.value, arguments, options)


def correct_launch(table: Tensor, pieces: Pieces, out: View | None, later_pieces: int, heads: int, span: int) -> Launch:
    parts = ceil_div(span, _CORRECTED_TOKENS)
    options = {"K": D.value, "TILE": 64, "num_warps": 8}
    return Launch(correct_kernel, later_pieces * heads * parts, (table, pieces, out, heads, parts), options)
