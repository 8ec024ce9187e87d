"""Shares a block's work out among its warpgroups.

Preparers take turns at the chunks, scans carry the state, and a mover fills and empties the stages. Four warpgroups
have 512 registers a thread between them and five have 480; the first listed gets what the others leave. A scan needs
152, or its wgmma is serialised. That leaves KDA no mover, unless the block has only half of a head.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from plait.delta.hopper.loads import Source, refill, start_loading
from plait.delta.hopper.prepare import allocate_notes, prepare_chunks
from plait.delta.hopper.scan import scan_chunks
from plait.delta.hopper.stages import ROWS, C, Stage, stage_of, step_on
from plait.delta.hopper.target import Target, send
from plait.delta.portable.gates import Gates


@gluon.jit
def _move_chunks(ring: Stage, source: Source, target: Target, PER_CHANNEL: gl.constexpr) -> None:
    """Empties and refills each stage that the state has passed."""
    VALUES: gl.constexpr = ring.v.shape[2]
    index, parity = 0, 0
    for offset in range(0, source.length, C):
        stage = stage_of(ring, index)
        mbarrier.wait(stage.free, parity)
        for first in gl.static_range(0, VALUES, ROWS):
            send(stage, target, offset, first)
        refill(stage, parity, source, offset + ring.ready.shape[0] * C, PER_CHANNEL)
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
        start_loading(stage_of(ring, chunk), source, chunk * C, PER_CHANNEL)
    first, second = allocate_notes(PER_CHANNEL), allocate_notes(PER_CHANNEL)
    if PER_CHANNEL and HALVED:
        gl.warp_specialize(
            [
                (_move_chunks, (ring, source, target, PER_CHANNEL)),
                (scan_chunks, (ring, source, target, 0, PER_CHANNEL, False)),
                (prepare_chunks, (ring, first, source, gates, scale, 0, 2, NORMALIZE, MILD)),
                (prepare_chunks, (ring, second, source, gates, scale, 1, 2, NORMALIZE, MILD)),
            ],
            [4, 4, 4],
            [168, 152, 152],
        )
    elif PER_CHANNEL:
        gl.warp_specialize(
            [
                (prepare_chunks, (ring, first, source, gates, scale, 0, 2, NORMALIZE, MILD)),
                (scan_chunks, (ring, source, target, 0, PER_CHANNEL, True)),
                (scan_chunks, (ring, source, target, ROWS, PER_CHANNEL, True)),
                (prepare_chunks, (ring, second, source, gates, scale, 1, 2, NORMALIZE, MILD)),
            ],
            [4, 4, 4],
            [152, 152, 104],
        )
    elif HALVED:
        gl.warp_specialize(
            [
                (_move_chunks, (ring, source, target, PER_CHANNEL)),
                (scan_chunks, (ring, source, target, 0, PER_CHANNEL, False)),
                (prepare_chunks, (ring, first, source, gates, scale, 0, 3, NORMALIZE, MILD)),
                (prepare_chunks, (ring, second, source, gates, scale, 1, 3, NORMALIZE, MILD)),
                (prepare_chunks, (ring, allocate_notes(PER_CHANNEL), source, gates, scale, 2, 3, NORMALIZE, MILD)),
            ],
            [4, 4, 4, 4],
            [176, 88, 88, 88],
        )
    else:
        gl.warp_specialize(
            [
                (_move_chunks, (ring, source, target, PER_CHANNEL)),
                (scan_chunks, (ring, source, target, 0, PER_CHANNEL, False)),
                (scan_chunks, (ring, source, target, ROWS, PER_CHANNEL, False)),
                (prepare_chunks, (ring, first, source, gates, scale, 0, 2, NORMALIZE, MILD)),
                (prepare_chunks, (ring, second, source, gates, scale, 1, 2, NORMALIZE, MILD)),
            ],
            [4, 4, 4, 4],
            [152, 152, 72, 72],
        )
