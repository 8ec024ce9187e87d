"""Shares a block's work out among its warps.

Scans carry the state, and a mover fills and empties the stages. Before the scans, a decayer takes each chunk, and then
KDA's preparer or one of GDN's solvers. Four warpgroups have 512 registers a thread between them; the first listed gets
what the others leave, and four single warps make one. A scan needs 152, or its wgmma is serialised. That leaves KDA no
mover, unless the block has only half of a head. Its two scans are then one partition.

The instruction cache leaves GDN only two solvers. Its half block is the whole one with an idle scan, since different
kernels slow each other on neighbouring processors.

The order of the partitions changes their speed by a few percent, and was found by timing.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from plait.core.hopper.primitives import set_barriers
from plait.delta.hopper.channel_decay import allocate_decay_notes, decay_chunks
from plait.delta.hopper.head_decay import decay_products
from plait.delta.hopper.head_gates import gate_chunks
from plait.delta.hopper.loads import Source, load_chunk
from plait.delta.hopper.prepare import allocate_notes, prepare_chunks
from plait.delta.hopper.scan import scan_chunks
from plait.delta.hopper.solvers import solve_chunks
from plait.delta.hopper.stages import ROWS, C, D, Stage, stage_of, step_on
from plait.delta.hopper.target import Target, send
from plait.delta.portable.gates import Gates


@gluon.jit
def _move_chunks(ring: Stage, source: Source, target: Target, PER_CHANNEL: gl.constexpr) -> None:
    """Fills the ring, and then empties and refills each stage that the state has passed."""
    LEAD: gl.constexpr = ring.free.shape[0] * C
    index, parity = 0, 1
    for offset in range(-LEAD, source.length, C):
        stage = stage_of(ring, index)
        if offset >= 0:
            mbarrier.wait(stage.free, parity)
            send(stage, target, offset, 0, ROWS)
            if not PER_CHANNEL and ~source.is_halved:
                send(stage, target, offset, ROWS, ROWS)
        if offset + LEAD < source.length:
            load_chunk(stage, source, offset + LEAD, PER_CHANNEL)
        index, parity = step_on(ring, index, parity, 1)


@gluon.jit
def _scan_second_half(ring: Stage, source: Source, target: Target) -> None:
    if ~source.is_halved:
        scan_chunks(ring, source, target, ROWS, False, True)


@gluon.jit
def share_out(
    ring: Stage,
    source: Source,
    gates: Gates,
    scale: gl.tensor,
    target: Target,
    NORMALIZE: gl.constexpr,
    MILD: gl.constexpr,
) -> None:
    PER_CHANNEL: gl.constexpr = gates.per_channel
    if PER_CHANNEL and ring.v.shape[2] == D:  # which has no mover
        for chunk in range(gl.minimum(gl.cdiv(source.length, C), ring.ready.shape[0])):
            load_chunk(stage_of(ring, chunk), source, chunk * C, PER_CHANNEL)
    if PER_CHANNEL or source.is_halved:
        set_barriers(ring.free, 1)
    else:
        set_barriers(ring.free, 2)

    if not PER_CHANNEL:
        gl.warp_specialize(
            [
                (decay_products, (ring, source, NORMALIZE)),
                (scan_chunks, (ring, source, target, 0, PER_CHANNEL, MILD)),
                (_scan_second_half, (ring, source, target)),
                (_move_chunks, (ring, source, target, PER_CHANNEL)),
                (gate_chunks, (ring, source, gates, scale)),
                (solve_chunks, (ring, source.length, scale, 0, 2, NORMALIZE)),
                (solve_chunks, (ring, source.length, scale, 1, 2, NORMALIZE)),
            ],
            [4, 4, 1, 1, 1, 1],
            [168, 168, 104, 104, 104, 104],
        )
    elif ring.v.shape[2] == ROWS:
        gl.warp_specialize(
            [
                (_move_chunks, (ring, source, target, PER_CHANNEL)),
                (scan_chunks, (ring, source, target, 0, PER_CHANNEL, MILD)),
                (decay_chunks, (ring, allocate_decay_notes(), source, gates, NORMALIZE, MILD)),
                (prepare_chunks, (ring, allocate_notes(), source, gates, scale, NORMALIZE, MILD)),
            ],
            [4, 4, 4],
            [168, 152, 152],
        )
    elif MILD:
        gl.warp_specialize(
            [
                (decay_chunks, (ring, allocate_decay_notes(), source, gates, NORMALIZE, MILD)),
                (scan_chunks, (ring, source, target, 0, PER_CHANNEL, MILD)),
                (prepare_chunks, (ring, allocate_notes(), source, gates, scale, NORMALIZE, MILD)),
            ],
            [8, 4],
            [152, 104],
        )
    else:  # the preparer is slowest here, and gains from being first
        gl.warp_specialize(
            [
                (prepare_chunks, (ring, allocate_notes(), source, gates, scale, NORMALIZE, MILD)),
                (scan_chunks, (ring, source, target, 0, PER_CHANNEL, MILD)),
                (decay_chunks, (ring, allocate_decay_notes(), source, gates, NORMALIZE, MILD)),
            ],
            [8, 4],
            [152, 104],
        )
