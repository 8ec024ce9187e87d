"""The warpgroups that carry the state. Each holds 64 of its rows in registers, through all of a run.

    R^T = V^T - S K^T        U^T = R^T T^T        O^T = S Q^T + R^T (P T)^T        S' = S * decay + U^T writers

Working transposed keeps S, R and U on the left of every product, where tensor cores read registers. When keys repeat,
the updates U nearly cancel, so T and U go in as two 16-bit parts each.
"""

import triton.language as tl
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
    sync_warps,
    two_parts,
    widen,
)
from plait.core.portable.views import View, at
from plait.delta.hopper.join import NEGLIGIBLE, REACH_STEP, pack_transition
from plait.delta.hopper.loads import Source, refill
from plait.delta.hopper.stages import ROWS, STATE_SHIFT, C, D, Stage, stage_of, step_on
from plait.delta.hopper.target import Target, send
from plait.delta.portable.states import SPACING

_STATE = gl.constexpr(accumulator(D.value))
_SMALL = gl.constexpr(accumulator(C.value))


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
def _start_reading(state: gl.tensor, stage: Stage, parity: gl.tensor) -> gl.tensor:
    """S K^T beside S Q^T. The last quarter of S waits for the first's registers."""
    OPERAND: gl.constexpr = stage.readers.dtype
    low, high = column_halves(state, accumulator(D // 2))
    third, last = column_halves(high, accumulator(D // 4))
    # Nothing is in flight. This keeps the conversions ahead of the barrier, and ptxas from adding a wait of its own.
    low, third = warpgroup_mma_wait(0, deps=[low.to(OPERAND), third.to(OPERAND)])
    mbarrier.wait(stage.ready, parity)
    read = _product(low, stage.readers.slice(0, D // 2, 1).permute([1, 0]), None)
    read = _product(third, stage.readers.slice(D // 2, D // 4, 1).permute([1, 0]), read)
    last = warpgroup_mma_wait(1, deps=[last])
    return _product(last.to(OPERAND), stage.readers.slice(3 * D // 4, D // 4, 1).permute([1, 0]), read)


@gluon.jit
def _advance(
    state: gl.tensor, stage: Stage, parity: gl.tensor, FIRST: gl.constexpr, PER_CHANNEL: gl.constexpr
) -> gl.tensor:
    """The state after a chunk. The chunk's output replaces its values."""
    OPERAND: gl.constexpr = stage.readers.dtype
    own_values = stage.v.slice(FIRST, ROWS, 1).permute([1, 0])
    read = _start_reading(state, stage, parity)
    values, factors = own_values.load(_SMALL), for_columns(stage.factors.slice(0, C), _SMALL)
    if not PER_CHANNEL:
        state *= for_columns(stage.decay, _STATE)
    recalled, answer = column_halves(warpgroup_mma_wait(0, deps=[read]), _SMALL)
    answer *= for_columns(stage.factors.slice(C, C), _SMALL)
    if PER_CHANNEL:  # only now are there registers for it
        decay = for_columns(stage.decay, _STATE)
    residual = (widen(values) + recalled * factors).to(OPERAND)

    updates = _product(residual, _rows_of(stage.solved, 2 * C), None)
    updates = _product(residual, _rows_of(stage.solved, 0), updates)
    answer = _product(residual, _rows_of(stage.solved, C), answer)
    if PER_CHANNEL:
        state *= decay
    updates, answer = warpgroup_mma_wait(0, deps=[updates, answer])
    most, rest = two_parts(updates, OPERAND)

    state = _product(most, stage.writers.slice(0, C), state)
    if PER_CHANNEL:
        state = _product(most, stage.writers.slice(C, C), state)
    state = _product(rest, stage.writers.slice(0, C), state)
    own_values.store(answer.to(own_values.dtype))
    return warpgroup_mma_wait(0, deps=[state])


@gluon.jit
def _larger(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@gluon.jit
def _cells(states: View, slot: gl.tensor, head: gl.tensor, rows: gl.tensor) -> gl.tensor:
    """Pointers to this warpgroup's rows of a state. With the constant part added last, they need few registers."""
    channels = column_index(D, _STATE)
    first = at(states, (slot, head, rows, channels % 8))
    return first + (channels // 8 * 8).to(gl.int64) * states.strides[3]


@gluon.constexpr_function
def _regrouped(in_registers: list[int], in_lanes: list[int]) -> gl.DistributedLinearLayout:
    """The state's layout, with the bits of the channel shared out anew among registers and four neighbouring lanes."""
    registers = [[0, bit] for bit in in_registers] + [[8, 0], [0, 32], [0, 64]]
    lanes = [[0, bit] for bit in in_lanes] + [[1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [ROWS.value, D.value])


@gluon.jit
def _store_narrow(states: View, slot: gl.tensor, target: Target, state: gl.tensor, FIRST: gl.constexpr) -> None:
    """Two rounds of shuffles give each thread 8 adjacent channels. Stores of only 2 would hold up the whole block."""
    WIDE: gl.constexpr = _regrouped([1, 2, 4], [8, 16])
    state = gl.convert_layout(state.to(states.base.dtype.element_ty), _regrouped([1, 2, 16], [8, 4]))
    rows = target.first_value + FIRST + row_index(ROWS, WIDE)
    channels = column_index(D, WIDE)
    first = at(states, (slot, target.head, rows, channels % 32))
    gl.store(first + (channels // 32 * 32).to(gl.int64) * states.strides[3], gl.convert_layout(state, WIDE))


@gluon.jit
def scan_chunks(
    ring: Stage, source: Source, target: Target, FIRST: gl.constexpr, PER_CHANNEL: gl.constexpr, MOVES: gl.constexpr
) -> None:
    """Carries the block's rows from FIRST on. If it `MOVES`, it also does the work of a mover."""
    HELD_AS: gl.constexpr = 2.0**-STATE_SHIFT if PER_CHANNEL else 1.0
    STAGES: gl.constexpr = ring.ready.shape[0]
    run, rows = target.run, target.first_value + FIRST + row_index(ROWS, _STATE)

    i, j = offset_columns(gl.where(target.is_transition, rows, -1), D, _STATE)
    state = (i == j).to(gl.float32)
    if run.first_carry >= 0:
        state = gl.load(_cells(target.carries, run.first_carry, target.head, rows)).to(gl.float32)
    elif target.states.pool is not None:
        if run.first_slot >= 0:
            state = gl.load(_cells(target.states.pool, run.first_slot, target.head, rows)).to(gl.float32)
    state *= HELD_AS

    index, parity, reach = 0, 0, 0
    sync_warps()  # or Triton would put one into the loop, for the first loads
    for offset in range(0, run.length, C):
        stage = stage_of(ring, index)
        if target.states.every_chunk is not None:
            if (offset % SPACING == 0) & (run.chunk_row >= 0):
                row = run.chunk_row + offset // SPACING
                _store_narrow(target.states.every_chunk, row, target, state * (1 / HELD_AS), FIRST)
        if target.states.snapshots is not None:
            if offset == run.snapshot_at:
                gl.store(_cells(target.states.snapshots, run.request, target.head, rows), state * (1 / HELD_AS))
        if target.is_transition & (offset % REACH_STEP == 0):
            largest = gl.reduce(gl.reduce(gl.abs(state), 1, _larger), 0, _larger)
            reach = gl.where(largest < NEGLIGIBLE * HELD_AS, reach, offset + REACH_STEP)
        state = _advance(state, stage, parity, FIRST, PER_CHANNEL)
        if MOVES:
            send(stage, target, offset, FIRST)
        sync_warps()
        mbarrier.arrive(stage.free)
        if MOVES and FIRST > 0:
            refill(stage, parity, source, offset + STAGES * C, PER_CHANNEL)
        index, parity = step_on(ring, index, parity, 1)

    state *= 1 / HELD_AS
    if target.is_transition:
        gl.store(target.reaches + FIRST // ROWS, reach)
    if run.last_carry >= 0:
        carried = gl.where(target.is_transition, pack_transition(state), state)
        gl.store(_cells(target.carries, run.last_carry, target.head, rows), carried)
    if target.states.snapshots is not None:
        if run.snapshot_at == run.length:
            gl.store(_cells(target.states.snapshots, run.request, target.head, rows), state)
    if target.states.pool is not None and target.states.update:
        if run.last_slot >= 0:
            gl.store(_cells(target.states.pool, run.last_slot, target.head, rows), state)
