"""The warpgroups that carry the state. Each holds 64 of its rows in registers, through all of a run.

    R^T = V^T - S K^T        U^T = R^T T^T        O^T = S Q^T + R^T (P T)^T        S' = S * decay + U^T writers

Working transposed keeps S, R and U on the left of every product, where tensor cores read registers. When keys repeat,
the updates U nearly cancel, so T and U go in as two 16-bit parts each.

A load from shared memory that follows a warp's product waits for its end, so loads go first where registers allow.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from plait.core.hopper.primitives import (
    accumulator,
    always,
    column_halves,
    for_columns,
    left_operand,
    offset_columns,
    relabel,
    row_index,
    sync_warps,
    two_parts,
    widen,
)
from plait.delta.hopper.channel_products import take_writers_to_end
from plait.delta.hopper.join import pack_transition
from plait.delta.hopper.loads import Source, load_chunk
from plait.delta.hopper.stages import STATE_SHIFT, C, D, Stage, publish, stage_of, step_on
from plait.delta.hopper.state_io import load_state, store_narrow, store_state
from plait.delta.hopper.target import Target, send
from plait.delta.portable.states import SPACING


@gluon.jit
def _product(left: gl.tensor, right: gl.shared_memory_descriptor, total: gl.tensor | None) -> gl.tensor:
    """Starts total + left @ right."""
    N: gl.constexpr = right.shape[1]
    LAYOUT: gl.constexpr = accumulator(N, gl.num_warps())
    left = relabel(left, left_operand(LAYOUT))
    if total is None:
        nothing = gl.zeros([left.shape[0], N], gl.float32, LAYOUT)
        return warpgroup_mma(left, right, nothing, use_acc=False, is_async=True)
    else:
        return warpgroup_mma(left, right, total, is_async=True)


@gluon.jit
def _rows_of(tile: gl.shared_memory_descriptor, FIRST: gl.constexpr) -> gl.shared_memory_descriptor:
    return tile.slice(FIRST, C).permute([1, 0])


@gluon.jit
def _read(part: gl.tensor, stage: Stage, FIRST: gl.constexpr, total: gl.tensor | None) -> gl.tensor:
    """Starts adding to S K^T beside S Q^T what the channels from FIRST on contribute."""
    return _product(part.to(stage.readers.dtype), stage.readers.slice(FIRST, part.shape[1], 1).permute([1, 0]), total)


@gluon.jit
def _recall_by_head(
    state: gl.tensor, stage: Stage, parity: gl.tensor, own_values: gl.shared_memory_descriptor
) -> gl.tuple:
    """GDN's (R^T, S Q^T, decayed state)."""
    SMALL: gl.constexpr = accumulator(C, gl.num_warps())
    low, high = column_halves(state, accumulator(D // 2, gl.num_warps()))
    low = warpgroup_mma_wait(0, deps=[low.to(stage.readers.dtype)])  # as for KDA, below
    mbarrier.wait(stage.ready, parity)
    values, decay = own_values.load(SMALL), for_columns(stage.decay, accumulator(D, gl.num_warps()))
    for_keys, for_queries = for_columns(stage.factors.slice(0, C), SMALL), for_columns(stage.factors.slice(C, C), SMALL)
    sync_warps()  # or ptxas would sink the loads
    read = _read(high, stage, D // 2, _read(low, stage, 0, None))
    if always(parity):
        state *= decay
    recalled, answer = column_halves(warpgroup_mma_wait(0, deps=[read]), SMALL)
    return widen(values) + recalled * for_keys, answer * for_queries, state


@gluon.jit
def _recall_by_channel(
    state: gl.tensor, stage: Stage, parity: gl.tensor, own_values: gl.shared_memory_descriptor
) -> gl.tuple:
    """KDA's (R^T, S Q^T, decay). It has fewer registers, so the last quarter of S waits for the first's."""
    OPERAND: gl.constexpr = stage.readers.dtype
    SMALL: gl.constexpr = accumulator(C, gl.num_warps())
    low, high = column_halves(state, accumulator(D // 2, gl.num_warps()))
    third, last = column_halves(high, accumulator(D // 4, gl.num_warps()))
    # Nothing is in flight. This keeps the conversions ahead of the barrier, and ptxas from adding a wait of its own.
    low, third = warpgroup_mma_wait(0, deps=[low.to(OPERAND), third.to(OPERAND)])
    mbarrier.wait(stage.ready, parity)
    values, factors = own_values.load(SMALL), for_columns(stage.factors.slice(0, C), SMALL)
    read = _read(third, stage, D // 2, _read(low, stage, 0, None))
    read = _read(warpgroup_mma_wait(1, deps=[last]), stage, 3 * D // 4, read)
    recalled, answer = column_halves(warpgroup_mma_wait(0, deps=[read]), SMALL)
    answer *= for_columns(stage.factors.slice(C, C), SMALL)
    decay = for_columns(stage.decay, accumulator(D, gl.num_warps()))
    return widen(values) + recalled * factors, answer, decay


@gluon.jit
def _advance(
    state: gl.tensor,
    stage: Stage,
    parity: gl.tensor,
    FIRST: gl.constexpr,
    PER_CHANNEL: gl.constexpr,
    MILD: gl.constexpr,
) -> gl.tensor:
    """The state after a chunk. The chunk's output replaces its values."""
    OPERAND: gl.constexpr = stage.readers.dtype
    own_values = stage.v.slice(FIRST, state.shape[0], 1).permute([1, 0])
    if PER_CHANNEL:
        residual, answer, decay = _recall_by_channel(state, stage, parity, own_values)
    else:
        residual, answer, state = _recall_by_head(state, stage, parity, own_values)
    residual = residual.to(OPERAND)

    updates = _product(residual, _rows_of(stage.solved_rest, 0), None)
    updates = _product(residual, _rows_of(stage.solved, 0), updates)
    answer = _product(residual, _rows_of(stage.solved, C), answer)
    if PER_CHANNEL:
        state *= decay
        updates, answer = warpgroup_mma_wait(0, deps=[updates, answer])
    else:
        updates = warpgroup_mma_wait(1, deps=[updates])
    if not MILD:  # the writers that `scan_chunks` stored
        publish()
    most, rest = two_parts(updates, OPERAND)

    state = _product(most, stage.writers.slice(0, C), state)
    if PER_CHANNEL:
        state = _product(most, stage.writers.slice(C, C), state)
    state = _product(rest, stage.writers.slice(0, C), state)
    if not PER_CHANNEL:
        answer = warpgroup_mma_wait(2, deps=[answer])
    own_values.store(answer.to(own_values.dtype))
    return warpgroup_mma_wait(0, deps=[state])


@gluon.jit
def scan_chunks(
    ring: Stage, source: Source, target: Target, FIRST: gl.constexpr, PER_CHANNEL: gl.constexpr, MILD: gl.constexpr
) -> None:
    """Carries the block's rows from FIRST on, 16 to a warp. If it has all of a head, it is the mover too."""
    MOVES: gl.constexpr = 16 * gl.num_warps() == D
    HELD_AS: gl.constexpr = 2.0**-STATE_SHIFT if PER_CHANNEL else 1.0
    LAYOUT: gl.constexpr = accumulator(D, gl.num_warps())
    run, head, first_row = target.run, target.head, target.first_value + FIRST

    rows = first_row + row_index(16 * gl.num_warps(), LAYOUT)
    i, j = offset_columns(gl.where(target.is_transition, rows, -1), D, LAYOUT)
    state = (i == j).to(gl.float32)
    if run.first_carry >= 0:
        state = load_state(target.carries, run.first_carry, head, first_row)
    elif target.states.pool is not None:
        if run.first_slot >= 0:
            state = load_state(target.states.pool, run.first_slot, head, first_row)
    state *= HELD_AS

    index, parity = 0, 0
    sync_warps()  # or Triton would put one into the loop, for the first loads
    for offset in range(0, run.length, C):
        stage = stage_of(ring, index)
        if target.states.every_chunk is not None:
            if (offset % SPACING == 0) & (run.chunk_row >= 0):
                row = run.chunk_row + offset // SPACING
                store_narrow(target.states.every_chunk, row, head, first_row, state * (1 / HELD_AS))
        if target.states.snapshots is not None:
            if offset == run.snapshot_at:
                store_state(target.states.snapshots, run.request, head, first_row, state * (1 / HELD_AS))
        if not MILD:  # the preparer, which may have a chunk to mend, has no time for it
            mbarrier.wait(stage.ready, parity)
            take_writers_to_end(stage)
        state = _advance(state, stage, parity, FIRST, PER_CHANNEL, MILD)
        if MOVES:
            send(stage, target, offset, 0, D)
        sync_warps()
        if not MOVES:
            mbarrier.arrive(stage.free)
        elif offset + ring.ready.shape[0] * C < run.length:
            load_chunk(stage, source, offset + ring.ready.shape[0] * C, PER_CHANNEL)
        index, parity = step_on(ring, index, parity, 1)

    state *= 1 / HELD_AS
    if run.last_carry >= 0:
        carried = gl.where(target.is_transition, pack_transition(state), state)
        store_state(target.carries, run.last_carry, head, first_row, carried)
    if target.states.snapshots is not None:
        if run.snapshot_at == run.length:
            store_state(target.states.snapshots, run.request, head, first_row, state)
    if target.states.pool is not None and target.states.update:
        if run.last_slot >= 0:
            store_state(target.states.pool, run.last_slot, head, first_row, state)
