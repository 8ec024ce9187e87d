"""Chains the pieces of a split request.

A piece maps a state S to S M + B. Carries 2 e and 2 e + 1 hold B and M of the piece before entry e of the table, and
this kernel replaces each B by the state itself. Before a request's second piece, B is already that. Its other carry
keeps the state that the request starts from, since the last piece may overwrite the pool before the first has begun.
"""

import triton.language as tl

from plait.core.portable.launch import follow_previous_kernel, kernel
from plait.core.portable.views import View, load, store
from plait.delta.hopper.plan import read_piece


@kernel
def chain_kernel(table: tl.tensor, carries: View, heads: int, K: tl.constexpr, ROWS: tl.constexpr) -> None:
    TILES: tl.constexpr = K // ROWS
    first, head = tl.program_id(0) // TILES // heads, tl.program_id(0) // TILES % heads
    rows, channels = tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, K)
    follow_previous_kernel()

    piece = read_piece(table, first)
    if (piece.length < 0) | (piece.number != 1):
        return
    state = load(carries, (2 * first, head, rows, channels[None, :]), None)
    for entry in tl.range(first + 1, first + 1 + piece.following, num_stages=3):
        added = load(carries, (2 * entry, head, rows, channels[None, :]), None)
        transition = load(carries, (2 * entry + 1, head, channels[:, None], channels[None, :]), None)
        state = tl.dot(state, transition, added, input_precision="tf32x3")
        store(carries, (2 * entry, head, rows, channels[None, :]), state, None)
