"""The warpgroups that run ahead of the state. Each loads every other chunk and does all that needs no state.

With G the running sum of g in the chunk, and unit-length keys:

    A_ij = sum_c k_ic k_jc exp(G_ic - G_jc), j < i        P_ij: the same with q_i, j <= i
    T = (I + diag(beta) A)^-1 diag(beta)

Keys stack above queries, so that one product of 64 rows gives both A and P. GDN multiplies q and k as they come, and
its lengths and decays go into the rows and columns of the small results.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from plait.core.hopper.primitives import (
    accumulator,
    column_index,
    for_columns,
    for_rows,
    left_operand,
    relabel,
    row_index,
    running_sum,
    two_parts,
    unswizzled,
    widen,
)
from plait.core.portable.numerics import LOG2_E
from plait.core.portable.views import View, fetch
from plait.delta.hopper.channel_decay import BLOCKS, decayed_products, read_gate, sum_gates
from plait.delta.hopper.loads import Source, finish_loading, start_loading
from plait.delta.hopper.solve import Workspace, allocate_workspace, solve
from plait.delta.hopper.stages import READER_SHIFT, STATE_SHIFT, C, D, Stage, publish, retyped, stage_of, step_on
from plait.delta.portable.gates import NORM_EPS, Gates, bounded, log_decay, step_size

PREPARERS = gl.constexpr(2)
_SMALL = gl.constexpr(accumulator(C.value))
_LANES = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))  # a token to a lane, for keys and queries


class Notes(NamedTuple):
    """Where the warps of one preparer exchange results. The vectors run over the keys and then the queries."""

    units: gl.shared_memory_descriptor  # the factor that gives a row unit length
    lengths: gl.shared_memory_descriptor  # the length that it should then count as having
    beta: gl.shared_memory_descriptor
    sums: gl.shared_memory_descriptor  # GDN: G in base 2. KDA: the total of each block of tokens
    space: Workspace


@gluon.jit
def allocate_notes(PER_CHANNEL: gl.constexpr) -> Notes:
    SUMS: gl.constexpr = [BLOCKS, D] if PER_CHANNEL else [2 * C]
    return Notes(
        gl.allocate_shared_memory(gl.float32, [2 * C], unswizzled(1)),
        gl.allocate_shared_memory(gl.float32, [2 * C], unswizzled(1)),
        gl.allocate_shared_memory(gl.float32, [2 * C], unswizzled(1)),
        gl.allocate_shared_memory(gl.float32, SUMS, unswizzled(len(SUMS))),
        allocate_workspace(),
    )


@gluon.jit
def _refill(
    ring: Stage,
    index: gl.tensor,
    parity: gl.tensor,
    source: Source,
    chunk: gl.tensor,
    PER_CHANNEL: gl.constexpr,
    QUERIES: gl.constexpr,
) -> None:
    """Loads the stage that this warpgroup prepared before `chunk`, as soon as the state has passed it."""
    AHEAD: gl.constexpr = ring.ready.shape[0] - PREPARERS
    if (chunk + AHEAD) * C < source.length:
        index, parity = step_on(ring, index, parity, AHEAD)
        stage = stage_of(ring, index)
        mbarrier.wait(stage.free, parity ^ 1)  # passes at once on the first lap
        start_loading(stage, source, chunk + AHEAD, PER_CHANNEL, QUERIES)


@gluon.jit
def _fetch_scalars(x: View, source: Source, chunk: gl.tensor) -> gl.tensor:
    token = chunk * C + column_index(C, _LANES) + gl.zeros([2, C], gl.int32, _LANES)
    return fetch(x, (source.row, source.start + token, source.head), token < source.length)


@gluon.jit
def _measure(rows: gl.tensor, notes: Notes, NORMALIZE: gl.constexpr) -> gl.tuple:
    """The `units` and `lengths` of keys above queries, which also go into the notes."""
    wide = widen(rows)
    squares = relabel(gl.sum(wide * wide, 1), gl.SliceLayout(1, _SMALL))
    units = gl.rsqrt(squares + (NORM_EPS if NORMALIZE else 1e-30))
    notes.units.store(units)
    if NORMALIZE:
        return units[:, None], 1.0
    else:
        lengths = (squares + 1e-30) * units
        notes.lengths.store(lengths)
        return units[:, None], lengths[:, None]


@gluon.jit
def _bring_near_unit_length(stage: Stage, units: gl.tensor) -> gl.tensor:
    """Scales fp16 readers by powers of two, lest the updates that go with them leave fp16. Returns what is left to do."""
    powers = (units.to(gl.int32, bitcast=True) & 0x7F800000).to(gl.float32, bitcast=True)
    rows = stage.readers.load(accumulator(D)).to(gl.float32) * relabel(powers, accumulator(D))
    stage.readers.store(rows.to(gl.float16))
    return units / powers


@gluon.jit
def prepare_chunks(
    ring: Stage,
    notes: Notes,
    source: Source,
    gates: Gates,
    scale: gl.tensor,
    FIRST: gl.constexpr,
    NORMALIZE: gl.constexpr,
    MILD: gl.constexpr,
    QUERIES: gl.constexpr,
) -> None:
    PER_CHANNEL: gl.constexpr = gates.per_channel
    for early in gl.static_range(FIRST, ring.ready.shape[0] - PREPARERS, PREPARERS):
        if early * C < source.length:
            start_loading(stage_of(ring, early), source, early, PER_CHANNEL, QUERIES)
    beta = _fetch_scalars(gates.beta, source, FIRST)
    if PER_CHANNEL:
        gate = read_gate(gates, source.head)
    else:
        g = _fetch_scalars(gates.g, source, FIRST)
    i, j = row_index(2 * C, _SMALL), column_index(C, _SMALL)

    index, parity = gl.to_tensor(FIRST), 0
    for chunk in range(FIRST, gl.cdiv(source.length, C), PREPARERS):
        stage, present = stage_of(ring, index), source.length - chunk * C
        inside = column_index(C, _LANES) < present
        steps = gl.where(inside, step_size(gates, beta.to(gl.float32)), 0.0)
        beta = _fetch_scalars(gates.beta, source, chunk + PREPARERS)
        if not PER_CHANNEL:
            summed = running_sum(
                gl.where(inside, bounded(log_decay(gates, g.to(gl.float32), source.head, 0, True)), 0.0) * LOG2_E, 1
            )
            g = _fetch_scalars(gates.g, source, chunk + PREPARERS)
        finish_loading(stage, parity, present, PER_CHANNEL)

        rows = retyped(stage.readers, stage.v.dtype).load(left_operand(_SMALL))
        if PER_CHANNEL:
            units, lengths = _measure(rows, notes, NORMALIZE)
            notes.beta.store(steps.reshape([2 * C]))
            summed = sum_gates(stage, gates, source.g.dtype, gate, present, notes.sums, MILD)
            products = decayed_products(stage, summed, notes.sums, notes.units, notes.space.products, MILD, QUERIES)
            _refill(ring, index, parity, source, chunk, PER_CHANNEL, QUERIES)
            reading, writing = 2.0 ** (STATE_SHIFT - READER_SHIFT), 2.0**-STATE_SHIFT
        else:
            nothing = gl.zeros([2 * C, C], gl.float32, _SMALL)
            keys = stage.readers.slice(0, C).permute([1, 0])
            products = warpgroup_mma(rows, keys, nothing, use_acc=False, is_async=True)
            units, lengths = _measure(rows, notes, NORMALIZE)
            notes.beta.store(steps.reshape([2 * C]))
            notes.sums.store(summed.reshape([2 * C]))
            so_far, whole = for_rows(notes.sums, _SMALL), for_rows(notes.sums.slice(C - 1, 1), _SMALL)
            between = gl.exp2(so_far - for_columns(notes.sums.slice(0, C), _SMALL))
            between *= for_columns(notes.units.slice(0, C), _SMALL)
            products = warpgroup_mma_wait(0, deps=[products]) * between * units
            if stage.readers.dtype == gl.float16:
                units = _bring_near_unit_length(stage, units)
            reading, writing = units * gl.exp2(so_far), units * gl.exp2(whole - so_far)
            stage.decay.store(gl.exp2(whole).reshape([1]))

        products *= gl.where(i < C, -for_rows(notes.beta, _SMALL) * lengths * lengths, 1.0)
        solved = solve(gl.where(j < gl.where(i < C, i, i - C + 1), products, 0.0), notes.space)
        lengths *= gl.where(i < C, 1.0, scale)
        solved *= gl.where(i < C, writing, lengths) * for_columns(notes.beta.slice(0, C), _SMALL)
        if not NORMALIZE:
            solved *= for_columns(notes.lengths.slice(0, C), _SMALL)
        most, rest = two_parts(solved, stage.solved.dtype)
        stage.solved.slice(0, 2 * C).store(most)
        stage.solved.slice(2 * C, 2 * C).store(rest)
        stage.factors.store((reading * gl.where(i < C, -lengths, lengths)).reshape([2 * C]))
        publish()
        mbarrier.arrive(stage.ready)
        if not PER_CHANNEL:
            _refill(ring, index, parity, source, chunk, PER_CHANNEL, QUERIES)
        index, parity = step_on(ring, index, parity, PREPARERS)
