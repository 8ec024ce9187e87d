"""Chains the pieces of a split request.

A piece maps a state S to S M + B. Carries 2 e and 2 e + 1 hold B and M of the piece before entry e of the table, and
this kernel replaces each B by the state itself. Before a request's second piece, B is already that. Its other carry
keeps the state that the request starts from, since the last piece may overwrite the pool before the first has begun.
"""

import triton
import triton.language as tl

from plait.core.portable.launch import follow_previous_kernel, kernel
from plait.core.portable.views import View, at, load, store
from plait.delta.hopper.plan import read_piece


@triton.jit
def pack_transition(x: tl.tensor) -> tl.tensor:
    """Turns each fp32 number into two of bf16 that add up to it, so that tensor cores can read M as it is stored."""
    most = x.to(tl.int32, bitcast=True) & -(1 << 16)
    rest = (x - most.to(tl.float32, bitcast=True)).to(tl.bfloat16).to(tl.uint16, bitcast=True)
    return (most | rest.to(tl.int32)).to(tl.float32, bitcast=True)


@kernel
def chain_kernel(table: tl.tensor, carries: View, heads: int, K: tl.constexpr, ROWS: tl.constexpr) -> None:
    TILES: tl.constexpr = K // ROWS
    first, head = tl.program_id(0) // TILES // heads, tl.program_id(0) // TILES % heads
    rows, channels = tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, K)
    halves = channels[:, None] * 2 * K + tl.arange(0, 2 * K)[None, :]
    follow_previous_kernel()

    piece = read_piece(table, first)
    if (piece.length < 0) | (piece.number != 1):
        return
    state = load(carries, (2 * first, head, rows, channels[None, :]), None)
    for entry in tl.range(first + 1, first + 1 + piece.following, num_stages=3):
        added = load(carries, (2 * entry, head, rows, channels[None, :]), None)
        transition = tl.load(at(carries, (2 * entry + 1, head)).to(tl.pointer_type(tl.bfloat16)) + halves)
        most = state.to(tl.bfloat16)
        parts = tl.dot(most, transition, tl.dot((state - most.to(tl.float32)).to(tl.bfloat16), transition))
        state = added + tl.sum(parts.reshape(ROWS, K, 2), 2)
        store(carries, (2 * entry, head, rows, channels[None, :]), state, None)
