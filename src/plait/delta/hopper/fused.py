"""The kernel. A block takes one piece of one value head: two warpgroups prepare chunks, and two carry the state."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from plait.core.hopper.primitives import kernel
from plait.core.portable.launch import follow_previous_kernel
from plait.core.portable.views import View
from plait.delta.hopper.loads import Source, start_loading
from plait.delta.hopper.plan import Piece, read_piece
from plait.delta.hopper.prepare import PREPARERS, allocate_notes, prepare_chunks
from plait.delta.hopper.scan import ROWS, Target, scan_chunks
from plait.delta.hopper.stages import C, Stage, allocate_ring, stage_of
from plait.delta.portable.gates import Gates
from plait.delta.portable.states import States

# For each thread. A block's four warpgroups have 512 between them.
_SCAN_REGISTERS = gl.constexpr(160)
_PREPARE_REGISTERS = gl.constexpr(96)


@gluon.jit
def _share_out(
    ring: Stage,
    source: Source,
    gates: Gates,
    scale: gl.tensor,
    target: Target,
    NORMALIZE: gl.constexpr,
    MILD: gl.constexpr,
    OUTPUT: gl.constexpr,
) -> None:
    PER_CHANNEL: gl.constexpr = gates.per_channel
    for chunk in range(gl.minimum(gl.cdiv(source.length, C), ring.ready.shape[0] if PER_CHANNEL else PREPARERS)):
        start_loading(stage_of(ring, chunk), source, chunk * C, PER_CHANNEL, OUTPUT)
    gl.warp_specialize(
        [
            (scan_chunks, (ring, source, target, 0, PER_CHANNEL, OUTPUT)),
            (scan_chunks, (ring, source, target, ROWS, PER_CHANNEL, OUTPUT)),
            (prepare_chunks, (ring, allocate_notes(PER_CHANNEL), source, gates, scale, 0, NORMALIZE, MILD, OUTPUT)),
            (prepare_chunks, (ring, allocate_notes(PER_CHANNEL), source, gates, scale, 1, NORMALIZE, MILD, OUTPUT)),
        ],
        [4, 4, 4],
        [_SCAN_REGISTERS, _PREPARE_REGISTERS, _PREPARE_REGISTERS],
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
    scale: float,
    heads: int,
    group: int,
    span: int,
    NORMALIZE: gl.constexpr,
    MILD: gl.constexpr,
    OUTPUT: gl.constexpr,
) -> None:
    """Without `OUTPUT`, two blocks find B and M of the piece before an entry: see `chain`."""
    PARTS: gl.constexpr = 1 if OUTPUT else 2
    head, entry, part = gl.program_id(0) % heads, gl.program_id(0) // heads // PARTS, gl.program_id(0) // heads % PARTS
    ring = allocate_ring(v.dtype, gates.per_channel)
    follow_previous_kernel()

    piece = read_piece(table, entry)
    if piece.length < 0:
        return
    if not OUTPUT:
        length = gl.where((piece.number == 1) & (part == 1), 0, span)
        piece = Piece(
            length,
            piece.request,
            piece.row,
            piece.start - span,
            piece.number - 1,
            piece.following + 1,
            2 * entry + part,
            piece.first_slot,
            piece.last_slot,
            piece.chunk_row,
            piece.snapshot_at,
        )
    # Built in the call, since assigning a tuple to a name turns its constants into run-time values.
    _share_out(
        ring,
        Source(q, k, v, g, piece.row, piece.start, piece.length, head, head // group),
        gates,
        scale,
        Target(out, states, carries, piece, head),
        NORMALIZE,
        MILD,
        OUTPUT,
    )
