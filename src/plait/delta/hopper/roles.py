"""Shares a block's work out among its warpgroups.

Preparers solve the chunks, scans carry the state, and a mover fills and empties the stages. KDA's chunks pass a
warpgroup that decays them first. Four warpgroups have 512 registers a thread between them and five have 480; the first
listed gets what the others leave. A scan needs 152, or its wgmma is serialised. That leaves KDA no mover, unless the
block has only half of a head. Its two scans are then one partition, so that its code fits the instruction cache.

The order of the partitions changes their speed by a few percent, and was found by timing.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from plait.delta.hopper.channel_decay import allocate_decay_notes, decay_chunks
from plait.delta.hopper.loads import Source, load_chunk
from plait.delta.hopper.prepare import allocate_notes, prepare_chunks
from plait.delta.hopper.scan import scan_chunks
from plait.delta.hopper.stages import ROWS, C, Stage, stage_of, step_on
from plait.delta.hopper.target import Target, send
from plait.delta.portable.gates import Gates


@gluon.jit
def _move_chunks(ring: Stage, source: Source, target: Target, PER_CHANNEL: gl.constexpr) -> None:
    """Empties and refills each stage that the state has passed."""
    VALUES: gl.constexpr = ring.v.shape[2]
    AHEAD: gl.constexpr = ring.ready.shape[0] * C
    index, parity = 0, 0
    for offset in range(0, source.length, C):
        stage = stage_of(ring, index)
        mbarrier.wait(stage.free, parity)
        for first in gl.static_range(0, VALUES, ROWS):
            send(stage, target, offset, first, ROWS)
        if offset + AHEAD < source.length:
            load_chunk(stage, source, offset + AHEAD, PER_CHANNEL)
        index, parity = step_on(ring, index, parity, 1)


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
    HALVED: gl.constexpr = ring.v.shape[2] == ROWS
    for chunk in range(gl.minimum(gl.cdiv(source.length, C), ring.ready.shape[0])):
        load_chunk(stage_of(ring, chunk), source, chunk * C, PER_CHANNEL)
    if PER_CHANNEL and HALVED:
        gl.warp_specialize(
            [
                (_move_chunks, (ring, source, target, PER_CHANNEL)),
                (scan_chunks, (ring, source, target, 0, PER_CHANNEL, MILD)),
                (decay_chunks, (ring, allocate_decay_notes(), source, gates, NORMALIZE, MILD)),
                (prepare_chunks, (ring, allocate_notes(), source, gates, scale, 0, 1, NORMALIZE, MILD)),
            ],
            [4, 4, 4],
            [168, 152, 152],
        )
    elif PER_CHANNEL and MILD:
        gl.warp_specialize(
            [
                (decay_chunks, (ring, allocate_decay_notes(), source, gates, NORMALIZE, MILD)),
                (scan_chunks, (ring, source, target, 0, PER_CHANNEL, MILD)),
                (prepare_chunks, (ring, allocate_notes(), source, gates, scale, 0, 1, NORMALIZE, MILD)),
            ],
            [8, 4],
            [152, 104],
        )
    elif PER_CHANNEL:  # the preparer is slowest here, and gains from being first
        gl.warp_specialize(
            [
                (prepare_chunks, (ring, allocate_notes(), source, gates, scale, 0, 1, NORMALIZE, MILD)),
                (scan_chunks, (ring, source, target, 0, PER_CHANNEL, MILD)),
                (decay_chunks, (ring, allocate_decay_notes(), source, gates, NORMALIZE, MILD)),
            ],
            [8, 4],
            [152, 104],
        )
    elif HALVED:
        gl.warp_specialize(
            [
                (_move_chunks, (ring, source, target, PER_CHANNEL)),
                (scan_chunks, (ring, source, target, 0, PER_CHANNEL, MILD)),
                (prepare_chunks, (ring, allocate_notes(), source, gates, scale, 0, 3, NORMALIZE, MILD)),
                (prepare_chunks, (ring, allocate_notes(), source, gates, scale, 1, 3, NORMALIZE, MILD)),
                (prepare_chunks, (ring, allocate_notes(), source, gates, scale, 2, 3, NORMALIZE, MILD)),
            ],
            [4, 4, 4, 4],
            [176, 88, 88, 88],
        )
    else:
        gl.warp_specialize(
            [
                (_move_chunks, (ring, source, target, PER_CHANNEL)),
                (scan_chunks, (ring, source, target, 0, PER_CHANNEL, MILD)),
                (scan_chunks, (ring, source, target, ROWS, PER_CHANNEL, MILD)),
                (prepare_chunks, (ring, allocate_notes(), source, gates, scale, 0, 2, NORMALIZE, MILD)),
                (prepare_chunks, (ring, allocate_notes(), source, gates, scale, 1, 2, NORMALIZE, MILD)),
            ],
            [4, 4, 4, 4],
            [152, 152, 72, 72],
        )
