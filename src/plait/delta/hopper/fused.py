"""The kernel. A block takes one run of one value head, or of half its values."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from plait.core.hopper.primitives import kernel
from plait.core.portable.launch import follow_previous_kernel
from plait.core.portable.views import View, at
from plait.delta.hopper.join import Pieces
from plait.delta.hopper.loads import Source
from plait.delta.hopper.plan import CARRIES, TRANSITION, read_run
from plait.delta.hopper.roles import share_out
from plait.delta.hopper.stages import ROWS, D, allocate_ring
from plait.delta.hopper.target import Target
from plait.delta.portable.gates import Gates
from plait.delta.portable.states import States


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
    pieces: Pieces,
    scale: float,
    heads: int,
    group: int,
    first_paired: int,
    pairs: int,
    VALUES: gl.constexpr,
    NORMALIZE: gl.constexpr,
    MILD: gl.constexpr,
) -> None:
    """`g` is KDA's. It is `MILD` if its bound keeps every chunk's decay within the range of bf16.

    The grid starts with the second blocks of `pairs` entries. They take half of the values if every entry has one, or
    if the plan says so. KDA's half blocks are a kernel of their own, with room for fewer `VALUES`.
    """
    head, entry = gl.program_id(0) % heads, gl.program_id(0) // heads - pairs
    is_second = entry < 0
    entry = gl.where(is_second, entry + pairs + first_paired, entry)
    ring = allocate_ring(v.dtype, VALUES, gates.per_channel)
    follow_previous_kernel()

    run = read_run(table, entry)
    is_paired = (entry >= first_paired) & (entry < first_paired + pairs)
    is_halved = is_paired & ((run.halved > 0) | (2 * pairs * heads == gl.num_programs(0)))
    if (run.length >= 0) & (is_halved | ~is_second):
        first_value, is_transition = gl.where(is_second, ROWS, 0), run.last_carry % CARRIES == TRANSITION
        value_row = gl.where(is_transition, -1, run.row)  # out of bounds, the copy engine gives zeros
        piece = run.last_carry // CARRIES
        rows = gl.where(is_transition, at(pieces.readouts, (piece, 0, head)), at(out, (run.row, run.start, head)))
        reaches = pieces.reaches + (piece * heads + head) * (D // ROWS) + first_value // ROWS
        stride = gl.where(is_transition, pieces.readouts.strides[1], out.strides[1])
        # Built in the call, since assigning a tuple to a name turns its constants into run-time values.
        share_out(
            ring,
            Source(q, k, v, g, run.row, value_row, run.start, run.length, head, head // group, first_value, is_halved),
            gates,
            scale,
            Target(rows + first_value, stride, reaches, states, pieces.carries, run, head, first_value, is_transition),
            NORMALIZE,
            MILD,
        )
