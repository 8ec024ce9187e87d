"""The warpgroups that run ahead of the state and solve each chunk. GDN has several, which take turns.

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
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from plait.core.hopper.primitives import (
    accumulator,
    for_columns,
    for_rows,
    quick_log2,
    relabel,
    running_sum,
    sync_warps,
    two_parts,
    unswizzled,
)
from plait.core.portable.numerics import LOG2_E
from plait.delta.hopper.channel_products import decayed_products
from plait.delta.hopper.lengths import are_keys, measure, start_products
from plait.delta.hopper.loads import Source, finish_loading
from plait.delta.hopper.scalars import BATCH, batch_tokens, fetch_scalars, note_scalars, scalars_of
from plait.delta.hopper.solve import Workspace, allocate_workspace, solve
from plait.delta.hopper.stages import (
    READER_SHIFT,
    STATE_SHIFT,
    C,
    D,
    Stage,
    publish,
    stage_of,
    step_on,
)
from plait.delta.portable.gates import Gates, bounded, log_decay, step_size

_SMALL = gl.constexpr(accumulator(C.value))


class Notes(NamedTuple):
    """Where the warps of one preparer exchange results. The vectors run over the keys and then the queries."""

    columns: gl.shared_memory_descriptor  # GDN: the log2 of the factor that gives a row unit length, less G
    beta: gl.shared_memory_descriptor  # of a batch of chunks
    sums: gl.shared_memory_descriptor  # GDN: their G in base 2
    space: Workspace


@gluon.jit
def allocate_notes() -> Notes:
    return Notes(
        gl.allocate_shared_memory(gl.float32, [2 * C], unswizzled(1)),
        gl.allocate_shared_memory(gl.float32, [BATCH, 2 * C], unswizzled(2)),
        gl.allocate_shared_memory(gl.float32, [BATCH, 2 * C], unswizzled(2)),
        allocate_workspace(),
    )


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
    if not PER_CHANNEL:
        raw_g = fetch_scalars(gates.g, source, FIRST * C, STRIDE)
    is_key = are_keys()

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
        if PER_CHANNEL:
            mbarrier.wait(stage.decayed, parity)
            products = decayed_products(ring, index, notes.space, MILD)
            reading, writing, units = 2.0 ** (STATE_SHIFT - READER_SHIFT), 2.0**-STATE_SHIFT, 1.0
            lengths = 1.0 if NORMALIZE else for_rows(stage.lengths, _SMALL)
        else:
            finish_loading(stage, parity, present, None)
            products, units, lengths = measure(start_products(stage), is_key, stage, NORMALIZE)
            sums = scalars_of(notes.sums, turn)
            products, reading, writing = _decay_by_head(stage, products, units, sums, notes.columns)

        products *= gl.where(is_key, -for_rows(beta, _SMALL) * lengths * lengths, 1.0) * units
        lengths *= gl.where(is_key, 1.0, scale)
        stage.factors.store((reading * gl.where(is_key, -lengths, lengths)).reshape([2 * C]))
        solved = solve(products, notes.space)
        solved = solved * gl.where(is_key, writing, lengths) * for_columns(beta.slice(0, C), _SMALL)
        if not NORMALIZE:
            solved *= for_columns(stage.lengths.slice(0, C), _SMALL)
        most, rest = two_parts(solved, stage.solved.dtype)
        stage.solved.store(gl.join(most, rest).permute([2, 0, 1]).reshape([4 * C, C]))
        publish()
        mbarrier.arrive(stage.ready)
        index, parity = step_on(ring, index, parity, PREPARERS)
        turn = (turn + 1) & (BATCH - 1)
