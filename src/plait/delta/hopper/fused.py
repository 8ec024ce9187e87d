"""The kernel. A block takes one run of one value head: two warpgroups prepare chunks, and two carry the state."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from plait.core.hopper.primitives import kernel
from plait.core.portable.launch import follow_previous_kernel
from plait.core.portable.views import View, at
from plait.delta.hopper.loads import Source, refill, start_loading
from plait.delta.hopper.plan import CARRIES, TRANSITION, read_run
from plait.delta.hopper.prepare import allocate_notes, prepare_chunks
from plait.delta.hopper.scan import scan_chunks
from plait.delta.hopper.stages import ROWS, C, D, Stage, allocate_ring, stage_of, step_on
from plait.delta.hopper.target import Target, send
from plait.delta.portable.gates import Gates
from plait.delta.portable.states import States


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
def _share_out(
    ring: Stage,
    source: Source,
    gates: Gates,
    scale: gl.tensor,
    target: Target,
    NORMALIZE: gl.constexpr,
    MILD: gl.constexpr,
) -> None:
    PER_CHANNEL: gl.constexpr = gates.per_channel
    for chunk in range(gl.minimum(gl.cdiv(source.length, C), ring.ready.shape[0])):
        start_loading(stage_of(ring, chunk), source, chunk * C, PER_CHANNEL)
    HALVED: gl.constexpr = ring.v.shape[2] == ROWS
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


@kernel
def fused_kernel(
    table: gl.tensor,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    g: tma.tensor_descriptor,
    gates: Gates,
    out: View,
    states: States,
    carries: View,
    readouts: View,
    scale: float,
    heads: int,
    group: int,
    NORMALIZE: gl.constexpr,
    MILD: gl.constexpr,
) -> None:
    """`g` is KDA's. It is `MILD` if its bound keeps every chunk's decay within the range of bf16."""
    VALUES: gl.constexpr = v.block_shape[3]
    block, first_value = gl.program_id(0) // (D // VALUES), gl.program_id(0) % (D // VALUES) * VALUES
    head = block % heads
    ring = allocate_ring(v.dtype, VALUES, gates.per_channel)
    follow_previous_kernel()

    run = read_run(table, block // heads)
    if run.length < 0:
        return
    is_transition = run.last_carry % CARRIES == TRANSITION
    value_row = gl.where(is_transition, -1, run.row)  # out of bounds, the copy engine gives zeros
    rows = gl.where(
        is_transition, at(readouts, (run.last_carry // CARRIES, 0, head)), at(out, (run.row, run.start, head))
    )
    stride = gl.where(is_transition, readouts.strides[1], out.strides[1])
    # Built in the call, since assigning a tuple to a name turns its constants into run-time values.
    _share_out(
        ring,
        Source(q, k, v, g, run.row, value_row, run.start, run.length, head, head // group, first_value),
        gates,
        scale,
        Target(rows + first_value, stride, states, carries, run, head, first_value, is_transition),
        NORMALIZE,
        MILD,
    )
