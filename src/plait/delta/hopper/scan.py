"""The warpgroups that carry the state. Each holds half of its rows in registers, through all of a piece.

    R^T = V^T - S K^T        U^T = R^T T^T        O^T = S Q^T + R^T (P T)^T        S' = S * decay + U^T writers

Working transposed keeps S, R and U on the left of every product, where tensor cores read registers. When keys repeat,
the updates U nearly cancel, so T and U go in as two 16-bit parts each.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from plait.core.hopper.primitives import (
    accumulator,
    column_halves,
    column_index,
    for_columns,
    left_operand,
    relabel,
    row_index,
    swizzled,
    two_parts,
    widen,
)
from plait.core.portable.views import View, at, load, store
from plait.delta.hopper.plan import Piece
from plait.delta.hopper.stages import STATE_SHIFT, C, D, Stage, release, stage_of, step_on
from plait.delta.portable.states import SPACING, States

ROWS = gl.constexpr(64)  # of the state, in one warpgroup
_STATE = gl.constexpr(accumulator(D.value))
_SMALL = gl.constexpr(accumulator(C.value))
_OUTPUT = gl.constexpr(gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))


class Target(NamedTuple):
    """Where the results for one piece and head go."""

    out: View
    states: States
    carries: View
    piece: Piece
    head: gl.tensor


@gluon.jit
def _product(left: gl.tensor, right: gl.shared_memory_descriptor, total: gl.tensor | None) -> gl.tensor:
    """Starts total + left @ right."""
    N: gl.constexpr = right.shape[1]
    left = relabel(left, left_operand(accumulator(N)))
    if total is None:
        return warpgroup_mma(left, right, gl.zeros([ROWS, N], gl.float32, accumulator(N)), use_acc=False, is_async=True)
    else:
        return warpgroup_mma(left, right, total, is_async=True)


@gluon.jit
def _rows_of(tile: gl.shared_memory_descriptor, FIRST: gl.constexpr) -> gl.shared_memory_descriptor:
    return tile.slice(FIRST, C).permute([1, 0])


@gluon.jit
def _advance(
    state: gl.tensor,
    stage: Stage,
    outbox: gl.shared_memory_descriptor,
    target: Target,
    offset: gl.tensor,
    FIRST: gl.constexpr,
    PER_CHANNEL: gl.constexpr,
    OUTPUT: gl.constexpr,
) -> gl.tensor:
    OPERAND: gl.constexpr = stage.readers.dtype
    operand = state.to(OPERAND)
    read = _product(operand, stage.readers.permute([1, 0]) if OUTPUT else _rows_of(stage.readers, 0), None)
    state *= for_columns(stage.decay, _STATE)
    values = stage.v.slice(FIRST, ROWS, 1).permute([1, 0]).load(_SMALL)
    read = warpgroup_mma_wait(0, deps=[read])
    if OUTPUT:
        recalled, answer = column_halves(read, _SMALL)
        answer *= for_columns(stage.factors.slice(C, C), _SMALL)
    else:
        recalled, values = read, gl.where(target.piece.carry % 2 == 0, values, gl.zeros_like(values))
    residual = (widen(values) + recalled * for_columns(stage.factors.slice(0, C), _SMALL)).to(OPERAND)

    updates = _product(residual, _rows_of(stage.solved, 2 * C), None)
    updates = _product(residual, _rows_of(stage.solved, 0), updates)
    if OUTPUT:
        answer = _product(residual, _rows_of(stage.solved, C), answer)
        updates, answer = warpgroup_mma_wait(0, deps=[updates, answer])
    else:
        updates = warpgroup_mma_wait(0, deps=[updates])
    most, rest = two_parts(updates, OPERAND)

    if PER_CHANNEL:
        state = _product(most, stage.writers.slice(C, C), state)
    state = _product(rest, stage.writers.slice(0, C), state)
    state = _product(most, stage.writers.slice(0, C), state)
    if OUTPUT:
        piece = target.piece
        outbox.permute([1, 0]).store(answer.to(outbox.dtype))
        answer = outbox.permute([1, 0]).load(_OUTPUT)
        token = column_index(C, _OUTPUT)
        first = at(target.out, (piece.row, piece.start + offset, target.head, FIRST))
        gl.store(
            first + token.to(gl.int64) * target.out.strides[1] + row_index(ROWS, _OUTPUT),
            answer,
            token < piece.length - offset,
        )
    return warpgroup_mma_wait(0, deps=[state])


@gluon.jit
def scan_chunks(
    ring: Stage, target: Target, FIRST: gl.constexpr, PER_CHANNEL: gl.constexpr, OUTPUT: gl.constexpr
) -> None:
    """Without `OUTPUT`, this finds the piece's carry instead."""
    HELD_AS: gl.constexpr = 2.0**-STATE_SHIFT if PER_CHANNEL else 1.0
    piece = target.piece
    rows, channels = FIRST + row_index(ROWS, _STATE), column_index(D, _STATE)
    cells = (target.head, rows, channels)

    state = gl.zeros([ROWS, D], gl.float32, _STATE)
    if OUTPUT and piece.carry >= 0:
        state = load(target.carries, (piece.carry,) + cells, None)
    elif piece.number > 0:
        state = ((rows == channels) & (piece.carry % 2 == 1)).to(gl.float32)
    elif target.states.pool is not None:
        if piece.first_slot >= 0:
            state = load(target.states.pool, (piece.first_slot,) + cells, None)
    state *= HELD_AS

    outbox = gl.allocate_shared_memory(ring.v.dtype, [C, ROWS], swizzled(ROWS))
    index, parity = 0, 0
    for offset in range(0, piece.length, C):
        stage = stage_of(ring, index)
        if target.states.every_chunk is not None:
            if offset % SPACING == 0:
                store(
                    target.states.every_chunk,
                    (piece.chunk_row + offset // SPACING,) + cells,
                    state * (1 / HELD_AS),
                    None,
                )
        if target.states.snapshots is not None:
            if offset == piece.snapshot_at:
                store(target.states.snapshots, (piece.request,) + cells, state * (1 / HELD_AS), None)
        mbarrier.wait(stage.ready, parity)
        state = _advance(state, stage, outbox, target, offset, FIRST, PER_CHANNEL, OUTPUT)
        release(stage)
        index, parity = step_on(ring, index, parity, 1)

    state *= 1 / HELD_AS
    if not OUTPUT:
        store(target.carries, (piece.carry,) + cells, state, None)
    if target.states.snapshots is not None:
        if piece.snapshot_at == piece.length:
            store(target.states.snapshots, (piece.request,) + cells, state, None)
    if target.states.pool is not None and target.states.update:
        if piece.last_slot >= 0:
            store(target.states.pool, (piece.last_slot,) + cells, state, None)
