"""Where the results of one run and head go, and how a chunk's output gets there."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import axis_index, column_index, row_index, sync_warps
from plait.core.portable.views import View
from plait.delta.hopper.plan import Run
from plait.delta.hopper.stages import ROWS, C, Stage
from plait.delta.portable.states import States


class Target(NamedTuple):
    out: gl.tensor  # points at the first output
    stride: gl.tensor
    reaches: gl.tensor  # of a transition, from `first_value` on
    states: States
    carries: View
    run: Run
    head: gl.tensor
    first_value: gl.tensor
    is_transition: gl.tensor


@gluon.jit
def _either(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a | b


@gluon.jit
def _note_reach(reach: gl.tensor, readout: gl.tensor, offset: gl.tensor) -> None:
    """Moves `reach` past a chunk, unless all of its readout is under 2^-63."""
    MATTERS: gl.constexpr = 0x6000 if readout.dtype == gl.bfloat16 else 0x7FFF  # the exponent's top bits, or any
    STRIPS: gl.constexpr = readout.shape[1] // ROWS
    bits = gl.reduce(readout.to(gl.int16, bitcast=True).reshape([C, STRIPS, ROWS // 8, 8]), 3, _either).to(gl.int32)
    LAYOUT: gl.constexpr = bits.type.layout
    reach += axis_index(STRIPS, 1, LAYOUT) + gl.zeros_like(bits)
    sync_warps()  # or a slow warp could move it back
    gl.store(reach, offset + C, (bits & MATTERS != 0) | (offset == 0))


@gluon.jit
def send(stage: Stage, target: Target, offset: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> None:
    """Stores COUNT columns of the output that has replaced a stage's values."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    token = row_index(C, LAYOUT)
    first = target.out + offset.to(gl.int64) * target.stride + FIRST
    cells = token.to(gl.int64) * target.stride + column_index(COUNT, LAYOUT)
    rows = stage.v.slice(FIRST, COUNT, 1).load(LAYOUT)
    gl.store(first + cells, rows, token < target.run.written - offset)
    if target.is_transition:
        _note_reach(target.reaches + FIRST // ROWS, rows, offset)
