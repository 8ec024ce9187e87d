"""Where the results of one run and head go, and how a chunk's output gets there."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import axis_index, column_index, reinterpret, row_index, swizzled, sync_warps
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
def _note_reach(target: Target, words: gl.tensor, offset: gl.tensor, FIRST: gl.constexpr) -> None:
    """Moves a transition's reach past a chunk, unless all of its readout is under 2^-63."""
    # The exponents' top bits, or any.
    MATTERS: gl.constexpr = 0x60006000 if target.out.dtype.element_ty == gl.bfloat16 else 0x7FFF7FFF
    STRIPS: gl.constexpr = 2 * words.shape[1] // ROWS
    TOKENS: gl.constexpr = 4 * gl.num_warps()  # that lie in different threads
    bits = gl.reduce(gl.reduce(words.reshape([C // TOKENS, TOKENS, STRIPS, ROWS // 8, 4]), 0, _either), 3, _either)
    LAYOUT: gl.constexpr = bits.type.layout
    reach = target.reaches + FIRST // ROWS + axis_index(STRIPS, 1, LAYOUT) + gl.zeros_like(bits)
    sync_warps()  # or a slow warp could move it back
    gl.store(reach, offset + C, (bits & MATTERS != 0) | (offset == 0))


@gluon.jit
def send(stage: Stage, target: Target, offset: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr) -> None:
    """Stores COUNT columns of the output that has replaced a stage's values, two to a word."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [gl.num_warps(), 1], [1, 0])
    WORDS: gl.constexpr = stage.v.shape[1] // 2
    tile = reinterpret(stage.v, gl.int32, [C, WORDS], swizzled(WORDS, 32))
    words = tile.slice(FIRST // 2, COUNT // 2, 1).load(LAYOUT)
    token = row_index(C, LAYOUT)
    rows = target.out + offset.to(gl.int64) * target.stride + FIRST + token.to(gl.int64) * target.stride
    cells = rows.to(gl.pointer_type(gl.int32)) + column_index(words.shape[1], LAYOUT)
    gl.store(cells, words, token < target.run.written - offset)
    if target.is_transition:
        _note_reach(target, words, offset, FIRST)
