"""The warpgroups that carry the state. Each holds half of its rows in registers, through all of a run.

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
    offset_columns,
    relabel,
    row_index,
    swizzled,
    sync_warps,
    two_parts,
    widen,
)
from plait.core.portable.views import View, at
from plait.delta.hopper.join import pack_transition
from plait.delta.hopper.loads import Source, refill
from plait.delta.hopper.plan import Run
from plait.delta.hopper.stages import STATE_SHIFT, C, D, Stage, stage_of, step_on
from plait.delta.portable.states import SPACING, States

ROWS = gl.constexpr(64)  # of the state, in one warpgroup
_STATE = gl.constexpr(accumulator(D.value))
_SMALL = gl.constexpr(accumulator(C.value))
_OUTPUT = gl.constexpr(gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1]))


class Target(NamedTuple):
    """Where the results of one run and head go."""

    rows: gl.tensor  # points at its first output
    stride: gl.tensor
    states: States
    carries: View
    run: Run
    head: gl.tensor
    is_transition: gl.tensor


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
    FIRST: gl.constexpr,
    PER_CHANNEL: gl.constexpr,
) -> gl.tensor:
    """The state after a chunk. `operand` is the one before it, in 16 bits. The chunk's output goes to `outbox`."""
    values = stage.v.slice(FIRST, ROWS, 1).permute([1, 0]).load(_SMALL)
    read = _product(operand, stage.readers.permute([1, 0]), None)
    factors = for_columns(stage.factors.slice(0, C), _SMALL)
    if not PER_CHANNEL:
        state *= for_columns(stage.decay, _STATE)
    recalled, answer = column_halves(warpgroup_mma_wait(0, deps=[read]), _SMALL)
    answer *= for_columns(stage.factors.slice(C, C), _SMALL)
    if PER_CHANNEL:  # only now are there registers for it
        decay = for_columns(stage.decay, _STATE)
    residual = (widen(values) + recalled * factors).to(operand.dtype)

    updates = _product(residual, _rows_of(stage.solved, 2 * C), None)
    updates = _product(residual, _rows_of(stage.solved, 0), updates)
    answer = _product(residual, _rows_of(stage.solved, C), answer)
    if PER_CHANNEL:
        state *= decay
    updates, answer = warpgroup_mma_wait(0, deps=[updates, answer])
    most, rest = two_parts(updates, operand.dtype)

    state = _product(most, stage.writers.slice(0, C), state)
    if PER_CHANNEL:
        state = _product(most, stage.writers.slice(C, C), state)
    state = _product(rest, stage.writers.slice(0, C), state)
    outbox.store(answer.to(outbox.dtype))
    return warpgroup_mma_wait(0, deps=[state])


@gluon.jit
def _cells(states: View, slot: gl.tensor, head: gl.tensor, FIRST: gl.constexpr) -> gl.tensor:
    """Pointers to this warpgroup's rows of a state. With the constant part added last, they need few registers."""
    channels = column_index(D, _STATE)
    first = at(states, (slot, head, FIRST + row_index(ROWS, _STATE), channels % 8))
    return first + (channels // 8 * 8).to(gl.int64) * states.strides[3]


@gluon.jit
def _send(answer: gl.tensor, target: Target, offset: gl.tensor, FIRST: gl.constexpr) -> None:
    token = column_index(C, _OUTPUT)
    first = target.rows + offset.to(gl.int64) * target.stride + FIRST
    cells = token.to(gl.int64) * target.stride + row_index(ROWS, _OUTPUT)
    gl.store(first + cells, answer, token < target.run.written - offset)


@gluon.jit
def scan_chunks(ring: Stage, source: Source, target: Target, FIRST: gl.constexpr, PER_CHANNEL: gl.constexpr) -> None:
    HELD_AS: gl.constexpr = 2.0**-STATE_SHIFT if PER_CHANNEL else 1.0
    STAGES: gl.constexpr = ring.ready.shape[0]
    run, rows = target.run, FIRST + row_index(ROWS, _STATE)

    i, j = offset_columns(gl.where(target.is_transition, rows, -1), D, _STATE)
    state = (i == j).to(gl.float32)
    if run.first_carry >= 0:
        state = gl.load(_cells(target.carries, run.first_carry, target.head, FIRST)).to(gl.float32)
    elif target.states.pool is not None:
        if run.first_slot >= 0:
            state = gl.load(_cells(target.states.pool, run.first_slot, target.head, FIRST)).to(gl.float32)
    state *= HELD_AS

    outbox = gl.allocate_shared_memory(ring.v.dtype, [C, ROWS], swizzled(ROWS)).permute([1, 0])
    index, parity, operand = 0, 0, state.to(ring.readers.dtype)
    sync_warps()  # or Triton would put one into the loop, for the first loads
    for offset in range(0, run.length, C):
        stage = stage_of(ring, index)
        if target.states.every_chunk is not None:
            if (offset % SPACING == 0) & (run.chunk_row >= 0):
                gl.store(_cells(target.states.every_chunk, run.chunk_row + offset // SPACING, target.head, FIRST), state * (1 / HELD_AS))
        if target.states.snapshots is not None:
            if offset == run.snapshot_at:
                gl.store(_cells(target.states.snapshots, run.request, target.head, FIRST), state * (1 / HELD_AS))
        mbarrier.wait(stage.ready, parity)
        state = _advance(state, operand, stage, outbox, FIRST, PER_CHANNEL)
        sync_warps()
        mbarrier.arrive(stage.free)
        answer = outbox.load(_OUTPUT)
        operand = state.to(operand.dtype)
        _send(answer, target, offset, FIRST)
        if PER_CHANNEL and FIRST > 0:  # KDA's preparers have no time to spare for this
            refill(stage, parity, source, offset + STAGES * C, PER_CHANNEL)
        index, parity = step_on(ring, index, parity, 1)

    state *= 1 / HELD_AS
    if run.last_carry >= 0:
        carried = gl.where(target.is_transition, pack_transition(state), state)
        gl.store(_cells(target.carries, run.last_carry, target.head, FIRST), carried)
    if target.states.snapshots is not None:
        if run.snapshot_at == run.length:
            gl.store(_cells(target.states.snapshots, run.request, target.head, FIRST), state)
    if target.states.pool is not None and target.states.update:
        if run.last_slot >= 0:
            gl.store(_cells(target.states.pool, run.last_slot, target.head, FIRST), state)
