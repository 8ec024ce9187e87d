"""KDA's decay, which differs by channel and so has to go into the rows of q and k before they are multiplied.

With G the running sum of the gates in base 2, a product needs 2^(G_i - G_j) as 2^(G_i - R) 2^(R - G_j). If no channel
falls by more than 2^-231 over the chunk, one R serves all of it and both factors fit bf16. Otherwise each block of 8
tokens has an R of its own, and tokens in different blocks use an R between them, so that neither factor exceeds 1.

A warp takes one such block, with a thread holding all 8 tokens of its channels. Tiles here are [block, token, channel].
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from plait.core.hopper.primitives import (
    accumulator,
    axis_index,
    column_index,
    for_rows,
    fresh,
    pick,
    reciprocal,
    relabel,
    row_index,
    running_sum,
    sync_warps,
    to_half,
    two_parts,
    uniform,
    widen,
)
from plait.core.portable.numerics import LOG2_E, exp
from plait.core.portable.views import load
from plait.delta.hopper.stages import READER_SHIFT, C, D, Stage, publish, retyped, stage_of
from plait.delta.portable.gates import STRONGEST_DECAY, Gates, bounded

_BLOCK = gl.constexpr(8)
BLOCKS = gl.constexpr(C // _BLOCK)
_WIDEST_FALL = gl.constexpr(2 * READER_SHIFT + 1)
_FLAT = gl.constexpr(gl.BlockedLayout([8, 4], [1, 32], [4, 1], [1, 0]))
_TILE = gl.constexpr(gl.BlockedLayout([1, 8, 4], [1, 1, 32], [4, 1, 1], [2, 1, 0]))


class Gate(NamedTuple):
    """A head's raw gate x enters the exponential as x * slope + offset."""

    slope: gl.tensor
    offset: gl.tensor
    rate: gl.tensor


@gluon.jit
def _index(SIZE: gl.constexpr, AXIS: gl.constexpr) -> gl.tensor:
    return axis_index(SIZE, AXIS, _TILE)


@gluon.jit
def _read(rows: gl.shared_memory_descriptor) -> gl.tensor:
    return relabel(rows.load(_FLAT).reshape([BLOCKS, _BLOCK, D]), _TILE)


@gluon.jit
def _write(tile: gl.shared_memory_descriptor, upper: gl.tensor, lower: gl.tensor) -> None:
    """Both halves of a tile at once, since Triton would put a barrier between two stores."""
    halves = gl.join(upper.to(tile.dtype).reshape([C, D]), lower.to(tile.dtype).reshape([C, D]))
    tile.store(halves.permute([2, 0, 1]).reshape([2 * C, D]))


@gluon.jit
def _write_parts(tile: gl.shared_memory_descriptor, x: gl.tensor) -> None:
    most, rest = two_parts(x, tile.dtype)
    _write(tile, most, rest)


@gluon.jit
def _unit_rows(raw: gl.shared_memory_descriptor, units: gl.shared_memory_descriptor, FIRST: gl.constexpr) -> gl.tensor:
    rows = widen(raw.slice(FIRST, C).load(_FLAT)) * for_rows(units.slice(FIRST, C), _FLAT)
    return relabel(rows.reshape([BLOCKS, _BLOCK, D]), _TILE)


@gluon.jit
def read_gate(gates: Gates, head: gl.tensor) -> Gate:
    bias, rate = gl.zeros([1, 1, D], gl.float32, _TILE), gl.to_tensor(1.0)
    if gates.dt_bias is not None:
        bias = load(gates.dt_bias, (head, _index(D, 2)), None)
    if gates.A_log is not None:
        rate = exp(load(gates.A_log, (head,), None))
    slope = gl.to_tensor(LOG2_E) if gates.lower_bound is None else rate * -LOG2_E
    return Gate(slope, bias * slope, rate)


@gluon.jit
def _softplus(x: gl.tensor) -> gl.tensor:
    """log2(1 + 2^x), with a relative error under 1e-5 even where it is tiny."""
    e = gl.exp2(-gl.abs(x))
    series = 1.44268292 + e * (-0.72042617 + e * (0.46917409 + e * (-0.30303624 + e * (0.1460329 - e * 0.0344359))))
    return gl.maximum(x, 0.0) + e * series


@gluon.jit
def sum_gates(
    raw: gl.shared_memory_descriptor,
    gates: Gates,
    gate: Gate,
    present: gl.tensor,
    totals: gl.shared_memory_descriptor,
    MILD: gl.constexpr,
) -> gl.tensor:
    """The running sum of the gates within each block, in base 2. Each block's total goes to `totals`."""
    g = widen(_read(raw))
    inside = _index(_BLOCK, 1) < present - _index(BLOCKS, 0) * _BLOCK
    if not gates.raw:
        factor = LOG2_E
    elif gates.lower_bound is None:
        g, factor = _softplus(g * gate.slope + gate.offset), -gate.rate
    else:
        g, factor = reciprocal(1.0 + gl.exp2(g * gate.slope + gate.offset)), gates.lower_bound * LOG2_E
    if not MILD:  # before the factor, which then costs nothing in the sum
        if gates.raw:
            g = gl.minimum(g, STRONGEST_DECAY * LOG2_E / gl.minimum(factor, -1e-30), propagate_nan=tl.PropagateNan.ALL)
        else:
            g = bounded(g)
    g *= gl.where(inside, factor, 0.0)
    summed = running_sum(g, 1)
    totals.store(pick(summed, _index(_BLOCK, 1) == _BLOCK - 1, 1))
    return summed


@gluon.jit
def _sum_of(totals: gl.shared_memory_descriptor) -> gl.tensor:
    return gl.sum(totals.load(gl.SliceLayout(0, _TILE)), 0)


@gluon.jit
def _sum_before(totals: gl.shared_memory_descriptor, block: gl.tensor) -> gl.tensor:
    earlier = _index(BLOCKS, 1) < block
    return gl.sum(totals.load(gl.SliceLayout(0, _TILE))[None, :, :] * earlier.to(gl.float32), 1)[:, None, :]


@gluon.jit
def _blocks_apart() -> gl.tensor:
    """For each entry of A above P: 0 within a block, 1 within a pair of blocks, and more beyond."""
    rows = fresh(row_index(2 * C, accumulator(C)) % C // _BLOCK)
    return rows ^ (column_index(C, accumulator(C)) // _BLOCK)


@gluon.jit
def _find_far_products(
    ring: Stage,
    index: gl.tensor,
    units: gl.shared_memory_descriptor,
    summed: gl.tensor,
    totals: gl.shared_memory_descriptor,
    far: gl.shared_memory_descriptor,
) -> None:
    """Leaves A above P in `far`, right for tokens in different blocks."""
    block, span = _index(BLOCKS, 0), 1
    while span < BLOCKS:
        stage = stage_of(ring, fresh(index))
        raw, tile = retyped(stage.readers, stage.v.dtype), retyped(stage.writers, gl.float16)
        middle = block & -2 * span | span
        factor = gl.exp2(-gl.abs(summed + (_sum_before(totals, block) - _sum_before(totals, middle))))
        _write(tile, _unit_rows(raw, units, 0) * factor, _unit_rows(raw, units, C) * factor)
        publish()
        nothing = gl.zeros([2 * C, C], gl.float32, accumulator(C))
        products = warpgroup_mma(tile, tile.slice(0, C).permute([1, 0]), nothing, use_acc=False)
        far.store(to_half(gl.where(_blocks_apart() >= span, products, far.load(accumulator(C)).to(gl.float32))))
        sync_warps()
        span *= 2


@gluon.jit
def _products(
    ring: Stage,
    index: gl.tensor,
    summed: gl.tensor,
    totals: gl.shared_memory_descriptor,
    units: gl.shared_memory_descriptor,
    spare: gl.shared_memory_descriptor,
    STEEP: gl.constexpr,
) -> gl.tensor:
    # Where both arms of a branch derive wgmma descriptors from one address, ptxas may compute them in only one.
    stage = stage_of(ring, fresh(index))
    raw, block = retyped(stage.readers, stage.v.dtype), _index(BLOCKS, 0)
    if STEEP:
        _find_far_products(ring, index, units, summed, totals, spare)
    start, whole = _sum_before(totals, block), _sum_of(totals)
    stage.decay.store(gl.exp2(whole))
    shift = gl.zeros_like(start) + READER_SHIFT
    if STEEP:
        shift -= gl.ceil(start)  # a whole number, so that taking it out again rounds nothing
    to_end = whole[None, :][None, :, :] + shift

    falling, key = gl.exp2(summed + (start + shift)), _unit_rows(raw, units, 0)
    _write(stage.readers, key * falling, _unit_rows(raw, units, C) * falling)
    rising = key * reciprocal(falling)
    _write_parts(stage.writers, rising)
    publish()
    products = gl.zeros([2 * C, C], gl.float32, accumulator(C))
    for first in gl.static_range(0, 2 * C, C):
        part = stage.writers.slice(first, C).permute([1, 0])
        products = warpgroup_mma(stage.readers, part, products, use_acc=first > 0, is_async=True)
    products = warpgroup_mma_wait(0, deps=[products])
    sync_warps()

    if STEEP:
        root = gl.exp2(0.5 * to_end)  # the whole factor could underflow where its product with a key does not
        _write_parts(stage.writers, rising * root * root)
        from_start = gl.exp2(gl.ceil(_sum_before(totals, block))).to(gl.bfloat16)
        keys, queries = _read(stage.readers.slice(0, C)), _read(stage.readers.slice(C, C))
        _write(stage.readers, keys * from_start, queries * from_start)
        return gl.where(_blocks_apart() == 0, products, spare.load(accumulator(C)).to(gl.float32))
    else:
        _write_parts(stage.writers, rising * gl.exp2(to_end))
        return products


@gluon.jit
def decayed_products(
    ring: Stage,
    index: gl.tensor,
    summed: gl.tensor,
    totals: gl.shared_memory_descriptor,
    units: gl.shared_memory_descriptor,
    spare: gl.shared_memory_descriptor,
    MILD: gl.constexpr,
) -> gl.tensor:
    """Writes the stage's readers, writers and decay. Returns A above P, with anything at all above their diagonals.

    `units` has the factors that give the rows of k and q unit length. With similar keys, T leaves little of A but the
    rounding of k_j, and the state would collect the rounding of the writers. So both go in as two parts.
    """
    if not MILD and uniform(gl.min(_sum_of(totals), 0) < -_WIDEST_FALL):
        products = _products(ring, index, summed, totals, units, spare, True)
    else:
        products = _products(ring, index, summed, totals, units, spare, False)
    return products
