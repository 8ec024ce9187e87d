"""The kernel. A block takes one run of one value head: two warpgroups prepare chunks, and two carry the state."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from plait.core.hopper.primitives import kernel
from plait.core.portable.launch import follow_previous_kernel
from plait.core.portable.views import View, at
from plait.delta.hopper.loads import Source, start_loading
from plait.delta.hopper.plan import CARRIES, TRANSITION, read_run
from plait.delta.hopper.prepare import PREPARERS, allocate_notes, prepare_chunks
from plait.delta.hopper.scan import ROWS, Target, scan_chunks
from plait.delta.hopper.stages import C, Stage, allocate_ring, stage_of
from plait.delta.portable.gates import Gates
from plait.delta.portable.states import States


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
    # A thread of each warpgroup gets these registers, of 512 in all. With fewer than 160, wgmma is serialised.
    SCAN: gl.constexpr = 160 if PER_CHANNEL else 168
    for chunk in range(gl.minimum(gl.cdiv(source.length, C), ring.ready.shape[0] if PER_CHANNEL else PREPARERS)):
        start_loading(stage_of(ring, chunk), source, chunk * C, PER_CHANNEL)
    gl.warp_specialize(
        [
            (scan_chunks, (ring, source, target, 0, PER_CHANNEL)),
            (scan_chunks, (ring, source, target, ROWS, PER_CHANNEL)),
            (prepare_chunks, (ring, allocate_notes(PER_CHANNEL), source, gates, scale, 0, NORMALIZE, MILD)),
            (prepare_chunks, (ring, allocate_notes(PER_CHANNEL), source, gates, scale, 1, NORMALIZE, MILD)),
        ],
        [4, 4, 4],
        [SCAN, 256 - SCAN, 256 - SCAN],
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
    head = gl.program_id(0) % heads
    ring = allocate_ring(v.dtype, gates.per_channel)
    follow_previous_kernel()

    run = read_run(table, gl.program_id(0) // heads)
    if run.length < 0:
        return
    is_transition = run.last_carry % CARRIES == TRANSITION
    value_row = gl.where(is_transition, -1, run.row)  # out of bounds, the copy engine gives zeros
    rows = gl.where(is_transition, at(readouts, (run.last_carry // CARRIES, 0, head)), at(out, (run.row, run.start, head)))
    stride = gl.where(is_transition, readouts.strides[1], out.strides[1])
    # Built in the call, since assigning a tuple to a name turns its constants into run-time values.
    _share_out(
        ring,
        Source(q, k, v, g, run.row, value_row, run.start, run.length, head, head // group),
        gates,
        scale,
        Target(rows, stride, states, carries, run, head, is_transition),
        NORMALIZE,
        MILD,
    )
