"""The warpgroup that puts KDA's decay into the rows of q and k. It differs by channel, so it cannot follow a product.

With G the running sum of the gates in base 2, a product needs 2^(G_i - G_j) as 2^(G_i - R) 2^(R - G_j). If no channel
falls by more than 2^-231 over the chunk, R = 0 serves all of it and both factors fit bf16. Otherwise the chunk is
steep: each block of 8 tokens has an R of its own, and `channel_products` mends the products between blocks.

A warp takes one such block, with a thread holding all 8 tokens of its channels. Tiles here are [block, token, channel].
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from plait.core.hopper.primitives import (
    axis_index,
    for_rows,
    pick,
    reciprocal,
    relabel,
    running_sum,
    sync_warps,
    two_parts,
    unswizzled,
    widen,
)
from plait.core.portable.numerics import LOG2_E, exp
from plait.core.portable.views import load
from plait.delta.hopper.factor_tables import note_factors
from plait.delta.hopper.lengths import are_keys, measure, start_products
from plait.delta.hopper.loads import Source, finish_loading, raw_gates
from plait.delta.hopper.stages import (
    BLOCK,
    BLOCKS,
    ONE,
    READER_SHIFT,
    ROOM,
    C,
    D,
    Stage,
    publish,
    retyped,
    stage_of,
    step_on,
)
from plait.delta.portable.gates import STRONGEST_DECAY, Gates, bounded

_WIDEST_FALL = gl.constexpr(231)
_TOTALS = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 4, 4], [1, 1, 32], [4, 1, 1], [2, 1, 0])))
_FLAT = gl.constexpr(gl.BlockedLayout([8, 4], [1, 32], [4, 1], [1, 0]))
_TILE = gl.constexpr(gl.BlockedLayout([1, 8, 4], [1, 1, 32], [4, 1, 1], [2, 1, 0]))


class DecayNotes(NamedTuple):
    units: gl.shared_memory_descriptor  # [2 C]: the factor that gives each key and query unit length
    totals: gl.shared_memory_descriptor  # [BLOCKS, D]: the sum of each block's gates
    offset: gl.shared_memory_descriptor  # [D]: that of the head's `Gate`


@gluon.jit
def allocate_decay_notes() -> DecayNotes:
    return DecayNotes(
        gl.allocate_shared_memory(gl.float32, [2 * C], unswizzled(1)),
        gl.allocate_shared_memory(gl.float32, [BLOCKS, D], unswizzled(2)),
        gl.allocate_shared_memory(gl.float32, [D], unswizzled(1)),
    )


class Gate(NamedTuple):
    """A head's raw gate x enters the exponential as x * slope + offset."""

    slope: gl.tensor
    offset: gl.shared_memory_descriptor  # in registers it would spill
    rate: gl.tensor


@gluon.jit
def _index(SIZE: gl.constexpr, AXIS: gl.constexpr) -> gl.tensor:
    return axis_index(SIZE, AXIS, _TILE)


@gluon.jit
def _read(rows: gl.shared_memory_descriptor) -> gl.tensor:
    return relabel(rows.load(_FLAT).reshape([BLOCKS, BLOCK, D]), _TILE)


@gluon.jit
def _write(tile: gl.shared_memory_descriptor, upper: gl.tensor, lower: gl.tensor) -> None:
    """Both halves of a tile at once, since Triton would put a barrier between two stores."""
    halves = gl.join(upper.to(tile.dtype).reshape([C, D]), lower.to(tile.dtype).reshape([C, D]))
    tile.store(halves.permute([2, 0, 1]).reshape([2 * C, D]))


@gluon.jit
def _unit_rows(raw: gl.shared_memory_descriptor, units: gl.shared_memory_descriptor, FIRST: gl.constexpr) -> gl.tensor:
    rows = widen(raw.slice(FIRST, C).load(_FLAT)) * for_rows(units.slice(FIRST, C), _FLAT)
    return relabel(rows.reshape([BLOCKS, BLOCK, D]), _TILE)


@gluon.jit
def _read_gate(gates: Gates, head: gl.tensor, offset: gl.shared_memory_descriptor) -> Gate:
    bias, rate = gl.zeros([1, 1, D], gl.float32, _TILE), gl.to_tensor(1.0)
    if gates.dt_bias is not None:
        bias = load(gates.dt_bias, (head, _index(D, 2)), None)
    if gates.A_log is not None:
        rate = exp(load(gates.A_log, (head,), None))
    slope = (
        gl.to_tensor(LOG2_E) if gates.lower_bound is None else gl.maximum(rate, 1e-30, tl.PropagateNan.ALL) * -LOG2_E
    )
    offset.store((bias * slope).reshape([D]))
    sync_warps()
    return Gate(slope, offset, rate)


@gluon.constexpr_function
def _minus_infinity(dtype: gl.dtype) -> int:
    """A word full of the raw gate that decays nothing."""
    return (0xFF800000 if dtype.is_fp32() else 0xFF80FF80 if dtype.is_bf16() else 0xFC00FC00) - (1 << 32)


@gluon.jit
def _softplus(x: gl.tensor) -> gl.tensor:
    """log2(1 + 2^x), with a relative error under 5e-4 even where it is tiny."""
    e = gl.exp2(gl.abs(x) * -1.0)  # a minus sign would cost a subtraction
    series = LOG2_E + e * (-0.70648117 + e * (0.37609806 - e * 0.11279292))
    return gl.maximum(x, 0.0) + e * series


@gluon.jit
def _sum_gates(
    raw: gl.shared_memory_descriptor,
    gates: Gates,
    gate: Gate,
    totals: gl.shared_memory_descriptor,
    MILD: gl.constexpr,
) -> gl.tensor:
    """The running sum of the gates within each block, in base 2. Each block's total goes to `totals`."""
    g, offset = widen(_read(raw)), gate.offset.load(gl.SliceLayout(0, gl.SliceLayout(0, _TILE)))[None, :][None, :, :]
    if not gates.raw:
        factor = LOG2_E
    elif gates.lower_bound is None:
        g, factor = _softplus(g * gate.slope + offset), -gate.rate
    else:
        g, factor = reciprocal(1.0 + gl.exp2(g * gate.slope + offset)), gates.lower_bound * LOG2_E
    if not MILD:  # before the factor, which then costs nothing in the sum
        if gates.raw:
            g = gl.minimum(g, STRONGEST_DECAY * LOG2_E / gl.minimum(factor, -1e-30), propagate_nan=tl.PropagateNan.ALL)
        else:
            g = bounded(g)
    summed = running_sum(g * factor, 1)
    totals.store(pick(summed, _index(BLOCK, 1) == BLOCK - 1, 1))
    return summed


@gluon.jit
def _apply_decay(stage: Stage, summed: gl.tensor, notes: DecayNotes, MILD: gl.constexpr) -> None:
    """With similar keys, T leaves little of A but the rounding of k_j. So the writers are in two parts.

    Until the chunk is solved, `solved` holds a steep chunk's factors from each block's R to that of the second block,
    the third and the first.
    """
    ends = relabel(running_sum(notes.totals.load(_TOTALS)[None, :, :], 1), _TILE)
    block, other = _index(BLOCKS, 0), _index(BLOCKS, 1)
    start = gl.sum(ends * (other + 1 == block).to(gl.float32), 1)[:, None, :]
    whole = pick(ends, other == BLOCKS - 1, 1)[:, None, :]
    stage.decay.store(gl.exp2(whole).reshape([D]))
    if MILD:
        to_end = gl.exp2(gl.broadcast(whole, start)[0] + READER_SHIFT)
    else:
        steep = gl.max((whole < -_WIDEST_FALL).to(gl.int32).reshape([D]), 0)
        stage.steep.store(gl.full([1], steep, gl.int32, ONE))
        reference = gl.zeros_like(start)
        if steep > 0:
            reference = gl.ceil(start)
            others = gl.where(other == BLOCKS - 1, 0.0, gl.ceil(ends))
            moves = gl.where(other == BLOCKS - 2, 0.0, gl.exp2(reference + ROOM - others))
            note_factors(stage.solved, moves.to(gl.bfloat16))
        root = gl.exp2(0.5 * (whole + (READER_SHIFT - reference)))  # exp2 gives no subnormal numbers, which matter here
        start, to_end = start - reference, root * root
    most, rest = two_parts(to_end, gl.bfloat16)
    note_factors(stage.to_end, gl.join(most, rest).permute([0, 1, 3, 2]).reshape([BLOCKS, 2, D]))

    raw = retyped(stage.readers, stage.v.dtype)
    falling, key = gl.exp2(summed + (start + READER_SHIFT)), _unit_rows(raw, notes.units, 0)
    _write(stage.readers, key * falling, _unit_rows(raw, notes.units, C) * falling)
    most, rest = two_parts(key * reciprocal(falling), gl.bfloat16)
    stage.writers.store(gl.join(most, rest).permute([0, 3, 1, 2]).reshape([2 * C, D]))


@gluon.jit
def decay_chunks(
    ring: Stage, notes: DecayNotes, source: Source, gates: Gates, NORMALIZE: gl.constexpr, MILD: gl.constexpr
) -> None:
    gate, is_key = _read_gate(gates, source.head, notes.offset), are_keys()
    index, parity = 0, 0
    for offset in tl.range(0, source.length, C, disable_licm=True):
        stage = stage_of(ring, index)
        finish_loading(stage, parity, source.length - offset, _minus_infinity(source.g.dtype) if gates.raw else 0)
        started = start_products(stage)
        summed = _sum_gates(raw_gates(stage, source.g.dtype), gates, gate, notes.totals, MILD)
        _, units, _ = measure(started, is_key, stage, NORMALIZE)
        notes.units.store(units.reshape([2 * C]))
        _apply_decay(stage, summed, notes, MILD)
        publish()
        mbarrier.arrive(stage.decayed)
        index, parity = step_on(ring, index, parity, 1)
