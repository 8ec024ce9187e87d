"""The warpgroups that run ahead of the state. They take turns at the chunks, and do all that needs no state.

With G the running sum of g in the chunk, and unit-length keys:

    A_ij = sum_c k_ic k_jc exp(G_ic - G_jc), j < i        P_ij: the same with q_i, j <= i
    T = (I + diag(beta) A)^-1 diag(beta)

Keys stack above queries, so that one product of 64 rows gives both A and P. GDN multiplies q and k as they come, and
its lengths and decays go into the rows and columns of the small results.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from plait.core.hopper.primitives import (
    accumulator,
    column_halves,
    column_index,
    for_columns,
    for_rows,
    fresh,
    pick,
    quick_log2,
    relabel,
    row_index,
    running_sum,
    sync_warps,
    two_parts,
    unswizzled,
)
from plait.core.portable.numerics import LOG2_E
from plait.delta.hopper.channel_decay import BLOCKS, decayed_products, read_gate, sum_gates
from plait.delta.hopper.loads import Source, finish_loading, raw_gates
from plait.delta.hopper.scalars import BATCH, batch_tokens, fetch_scalars, note_scalars, scalars_of
from plait.delta.hopper.solve import Workspace, allocate_workspace, diagonal_blocks, solve
from plait.delta.hopper.stages import READER_SHIFT, STATE_SHIFT, C, D, Stage, publish, retyped, stage_of, step_on
from plait.delta.portable.gates import NORM_EPS, Gates, bounded, log_decay, step_size

_SMALL = gl.constexpr(accumulator(C.value))


class Notes(NamedTuple):
    """Where the warps of one preparer exchange results. The vectors run over the keys and then the queries."""

    units: gl.shared_memory_descriptor  # the factor that gives a row unit length. GDN: its log2, less G
    lengths: gl.shared_memory_descriptor  # the length that it should then count as having
    beta: gl.shared_memory_descriptor  # of a batch of chunks
    sums: gl.shared_memory_descriptor  # GDN: their G in base 2. KDA: the total of each block of tokens
    space: Workspace


@gluon.jit
def allocate_notes(PER_CHANNEL: gl.constexpr) -> Notes:
    SUMS: gl.constexpr = [BLOCKS, D] if PER_CHANNEL else [BATCH, 2 * C]
    return Notes(
        gl.allocate_shared_memory(gl.float32, [2 * C], unswizzled(1)),
        gl.allocate_shared_memory(gl.float32, [2 * C], unswizzled(1)),
        gl.allocate_shared_memory(gl.float32, [BATCH, 2 * C], unswizzled(2)),
        gl.allocate_shared_memory(gl.float32, SUMS, unswizzled(2)),
        allocate_workspace(),
    )


@gluon.jit
def _start_products(stage: Stage) -> gl.tensor:
    """The raw rows times each other. Tensor cores find their lengths far faster than other units would."""
    rows, nothing = retyped(stage.readers, stage.v.dtype), gl.zeros([2 * C, 2 * C], gl.float32, accumulator(2 * C))
    return warpgroup_mma(rows, rows.permute([1, 0]), nothing, use_acc=False, is_async=True)


@gluon.jit
def _measure(started: gl.tensor, is_key: gl.tensor, notes: Notes, NORMALIZE: gl.constexpr) -> gl.tuple:
    """(the rows' products with the keys, their `units`, their `lengths`). The lengths also go into the notes."""
    products, with_queries = column_halves(warpgroup_mma_wait(0, deps=[started]), _SMALL)
    with_own = gl.where(is_key, products, with_queries)
    on_diagonal = row_index(2 * C, accumulator(8)) % 8 == column_index(8, accumulator(8))
    squares = relabel(pick(diagonal_blocks(with_own), on_diagonal, 1), gl.SliceLayout(1, _SMALL))
    units = gl.rsqrt(squares + (NORM_EPS if NORMALIZE else 1e-30))
    if NORMALIZE:
        return products, units[:, None], 1.0
    else:
        lengths = (squares + 1e-30) * units
        notes.lengths.store(lengths)
        return products, units[:, None], lengths[:, None]


@gluon.jit
def _bring_near_unit_length(stage: Stage, units: gl.tensor) -> gl.tensor:
    """Scales fp16 readers by powers of two, lest their updates leave its range. Returns the rest of `units`."""
    powers = (units.to(gl.int32, bitcast=True) & 0x7F800000).to(gl.float32, bitcast=True)
    rows = stage.readers.load(accumulator(D)).to(gl.float32) * relabel(powers, accumulator(D))
    stage.readers.store(rows.to(gl.float16))
    return units / powers


@gluon.jit
def _decay_by_head(
    stage: Stage,
    products: gl.tensor,
    units: gl.tensor,
    sums: gl.shared_memory_descriptor,
    spare: gl.shared_memory_descriptor,
) -> gl.tuple:
    """GDN's (A above P, but for the rows' `units`; the factors with which rows read the state; and write it)."""
    so_far, whole = for_rows(sums, _SMALL), for_rows(sums.slice(C - 1, 1), _SMALL)
    spare.store((quick_log2(units) - so_far).reshape([2 * C]))
    products *= gl.exp2(so_far + for_columns(spare.slice(0, C), _SMALL))
    if stage.readers.dtype == gl.float16:
        units = _bring_near_unit_length(stage, units)
    stage.decay.store(gl.exp2(whole).reshape([1]))
    return products, units * gl.exp2(so_far), units * gl.exp2(whole - so_far)


@gluon.jit
def prepare_chunks(
    ring: Stage,
    notes: Notes,
    source: Source,
    gates: Gates,
    scale: gl.tensor,
    FIRST: gl.constexpr,
    PREPARERS: gl.constexpr,
    NORMALIZE: gl.constexpr,
    MILD: gl.constexpr,
) -> None:
    TIGHT: gl.constexpr = ring.v.shape[2] == D  # beside two scans, hoisted addresses would spill
    PER_CHANNEL: gl.constexpr = gates.per_channel
    STRIDE: gl.constexpr = PREPARERS * C
    raw_beta = fetch_scalars(gates.beta, source, FIRST * C, STRIDE)
    if PER_CHANNEL:
        gate = read_gate(gates, source.head)
    else:
        raw_g = fetch_scalars(gates.g, source, FIRST * C, STRIDE)
    is_key = fresh(row_index(2 * C, _SMALL) // C) == 0  # as a uniform predicate, each use would cost an instruction

    index, parity, turn = gl.to_tensor(FIRST), 0, 0
    for offset in tl.range(FIRST * C, source.length, STRIDE, disable_licm=TIGHT):
        if turn == 0:
            inside = batch_tokens(offset, STRIDE) < source.length
            note_scalars(notes.beta, gl.where(inside, step_size(gates, raw_beta.to(gl.float32)), 0.0))
            raw_beta = fetch_scalars(gates.beta, source, offset + BATCH * STRIDE, STRIDE)
            if not PER_CHANNEL:
                g = bounded(log_decay(gates, raw_g.to(gl.float32), source.head, 0, True))
                note_scalars(notes.sums, running_sum(gl.where(inside, g, 0.0) * LOG2_E, 2))
                raw_g = fetch_scalars(gates.g, source, offset + BATCH * STRIDE, STRIDE)
            sync_warps()
        stage, present, beta = stage_of(ring, index), source.length - offset, scalars_of(notes.beta, turn)
        finish_loading(stage, parity, present, PER_CHANNEL)
        started = _start_products(stage)

        if PER_CHANNEL:
            summed = sum_gates(raw_gates(stage, source.g.dtype), gates, gate, present, notes.sums, MILD)
            _, units, lengths = _measure(started, is_key, notes, NORMALIZE)
            notes.units.store(units.reshape([2 * C]))
            products = decayed_products(ring, index, summed, notes.sums, notes.units, notes.space.products, MILD)
            reading, writing = 2.0 ** (STATE_SHIFT - READER_SHIFT), 2.0**-STATE_SHIFT
            units = 1.0
        else:
            products, units, lengths = _measure(started, is_key, notes, NORMALIZE)
            sums = scalars_of(notes.sums, turn)
            products, reading, writing = _decay_by_head(stage, products, units, sums, notes.units)

        products *= gl.where(is_key, -for_rows(beta, _SMALL) * lengths * lengths, 1.0) * units
        lengths *= gl.where(is_key, 1.0, scale)
        stage.factors.store((reading * gl.where(is_key, -lengths, lengths)).reshape([2 * C]))
        solved = solve(products, notes.space)
        solved = solved * gl.where(is_key, writing, lengths) * for_columns(beta.slice(0, C), _SMALL)
        if not NORMALIZE:
            solved *= for_columns(notes.lengths.slice(0, C), _SMALL)
        most, rest = two_parts(solved, stage.solved.dtype)
        stage.solved.store(gl.join(most, rest).permute([2, 0, 1]).reshape([4 * C, C]))
        publish()
        mbarrier.arrive(stage.ready)
        index, parity = step_on(ring, index, parity, PREPARERS)
        turn = (turn + 1) & (BATCH - 1)
