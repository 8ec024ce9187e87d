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
    sync_warps,
    two_parts,
    widen,
)
from plait.core.portable.views import View, at, load, store
from plait.delta.hopper.chain import pack_transition
from plait.delta.hopper.loads import Source, refill
from plait.delta.hopper.plan import Piece
from plait.delta.hopper.stages import STATE_SHIFT, C, D, Stage, stage_of, step_on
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
    operand: gl.tensor,
    stage: Stage,
    outbox: gl.shared_memory_descriptor,
    has_values: gl.tensor,
    FIRST: gl.constexpr,
    PER_CHANNEL: gl.constexpr,
    OUTPUT: gl.constexpr,
) -> gl.tensor:
    """The state after a chunk. `operand` is the one before it, in 16 bits. The chunk's output goes to `outbox`."""
    read = _product(operand, stage.readers.permute([1, 0]) if OUTPUT else _rows_of(stage.readers, 0), None)
    if not PER_CHANNEL:
        state *= for_columns(stage.decay, _STATE)
    values = stage.v.slice(FIRST, ROWS, 1).permute([1, 0]).load(_SMALL)
    factors = for_columns(stage.factors.slice(0, C), _SMALL)
    read = warpgroup_mma_wait(0, deps=[read])
    if OUTPUT:
        recalled, answer = column_halves(read, _SMALL)
        answer *= for_columns(stage.factors.slice(C, C), _SMALL)
    else:
        recalled, values = read, gl.where(has_values, values, gl.zeros_like(values))
    if PER_CHANNEL:  # only now are there registers for it
        decay = for_columns(stage.decay, _STATE)
    residual = (widen(values) + recalled * factors).to(operand.dtype)

    updates = _product(residual, _rows_of(stage.solved, 2 * C), None)
    updates = _product(residual, _rows_of(stage.solved, 0), updates)
    if OUTPUT:
        answer = _product(residual, _rows_of(stage.solved, C), answer)
    if PER_CHANNEL:
        state *= decay
    if OUTPUT:
        updates, answer = warpgroup_mma_wait(0, deps=[updates, answer])
    else:
        updates = warpgroup_mma_wait(0, deps=[updates])
    most, rest = two_parts(updates, operand.dtype)

    state = _product(most, stage.writers.slice(0, C), state)
    if PER_CHANNEL:
        state = _product(most, stage.writers.slice(C, C), state)
    state = _product(rest, stage.writers.slice(0, C), state)
    if OUTPUT:
        outbox.store(answer.to(outbox.dtype))
    return warpgroup_mma_wait(0, deps=[state])


@gluon.jit
def _send(answer: gl.tensor, target: Target, offset: gl.tensor, FIRST: gl.constexpr) -> None:
    piece, token = target.piece, column_index(C, _OUTPUT)
    first = at(target.out, (piece.row, piece.start + offset, target.head, FIRST))
    cells = token.to(gl.int64) * target.out.strides[1] + row_index(ROWS, _OUTPUT)
    gl.store(first + cells, answer, token < piece.length - offset)


@gluon.jit
def scan_chunks(
    ring: Stage, source: Source, target: Target, FIRST: gl.constexpr, PER_CHANNEL: gl.constexpr, OUTPUT: gl.constexpr
) -> None:
    """Without `OUTPUT`, this finds the piece's carry instead."""
    HELD_AS: gl.constexpr = 2.0**-STATE_SHIFT if PER_CHANNEL else 1.0
    STAGES: gl.constexpr = ring.ready.shape[0]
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

    outbox = gl.allocate_shared_memory(ring.v.dtype, [C, ROWS], swizzled(ROWS)).permute([1, 0])
    index, parity, operand = 0, 0, state.to(ring.readers.dtype)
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
        state = _advance(state, operand, stage, outbox, piece.carry % 2 == 0, FIRST, PER_CHANNEL, OUTPUT)
        sync_warps()
        mbarrier.arrive(stage.free)
        if OUTPUT:
            answer = outbox.load(_OUTPUT)
        if PER_CHANNEL and FIRST > 0:
            refill(stage, parity, source, offset + STAGES * C, PER_CHANNEL, OUTPUT)
        operand = state.to(operand.dtype)
        if OUTPUT:
            _send(answer, target, offset, FIRST)
        index, parity = step_on(ring, index, parity, 1)

    state *= 1 / HELD_AS
    if not OUTPUT:
        is_transition = (piece.number > 0) & (piece.carry % 2 == 1)
        store(target.carries, (piece.carry,) + cells, gl.where(is_transition, pack_transition(state), state), None)
    if target.states.snapshots is not None:
        if piece.snapshot_at == piece.length:
            store(target.states.snapshots, (piece.request,) + cells, state, None)
    if target.states.pool is not None and target.states.update:
        if piece.last_slot >= 0:
            store(target.states.pool, (piece.last_slot,) + cells, state, None)
