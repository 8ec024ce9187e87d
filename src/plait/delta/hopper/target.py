"""Where the results of one run and head go, and how a chunk's output gets there."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import column_index, row_index
from plait.core.portable.views import View
from plait.delta.hopper.plan import Run
from plait.delta.hopper.stages import ROWS, C, Stage
from plait.delta.portable.states import States

_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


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
def send(stage: Stage, target: Target, offset: gl.tensor, FIRST: gl.constexpr) -> None:
    """Stores ROWS columns of the output that has replaced a stage's values."""
    token = row_index(C, _LAYOUT)
    first = target.out + offset.to(gl.int64) * target.stride + FIRST
    cells = token.to(gl.int64) * target.stride + column_index(ROWS, _LAYOUT)
    gl.store(first + cells, stage.v.slice(FIRST, ROWS, 1).load(_LAYOUT), token < target.run.written - offset)
