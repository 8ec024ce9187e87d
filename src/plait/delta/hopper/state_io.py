"""Moves the rows of a state that a scan holds between its registers and global memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import accumulator, column_index, row_index
from plait.core.portable.views import View, at
from plait.delta.hopper.stages import D


@gluon.jit
def _cells(
    states: View, slot: gl.tensor, head: gl.tensor, first_row: gl.tensor, LAYOUT: gl.constexpr, SHARED: gl.constexpr
) -> gl.tensor:
    """Four lanes share each SHARED channels. With the constant part added last, the pointers need few registers."""
    channels = column_index(D, LAYOUT)
    first = at(states, (slot, head, first_row + row_index(16 * gl.num_warps(), LAYOUT), channels % SHARED))
    return first + (channels // SHARED * SHARED).to(gl.int64) * states.strides[3]


@gluon.jit
def load_state(states: View, slot: gl.tensor, head: gl.tensor, first_row: gl.tensor) -> gl.tensor:
    return gl.load(_cells(states, slot, head, first_row, accumulator(D, gl.num_warps()), 8)).to(gl.float32)


@gluon.jit
def store_state(states: View, slot: gl.tensor, head: gl.tensor, first_row: gl.tensor, state: gl.tensor) -> None:
    gl.store(_cells(states, slot, head, first_row, accumulator(D, gl.num_warps()), 8), state)


@gluon.constexpr_function
def _regrouped(in_registers: list[int], in_lanes: list[int], warps: int) -> gl.DistributedLinearLayout:
    """The state's layout, with the bits of the channel shared out anew among registers and four neighbouring lanes."""
    registers = [[0, bit] for bit in in_registers] + [[8, 0], [0, 32], [0, 64]]
    lanes = [[0, bit] for bit in in_lanes] + [[1, 0], [2, 0], [4, 0]]
    in_warps = [[16 << bit, 0] for bit in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, in_warps, [], [16 * warps, D.value])


@gluon.jit
def store_narrow(states: View, slot: gl.tensor, head: gl.tensor, first_row: gl.tensor, state: gl.tensor) -> None:
    """Two rounds of shuffles give each thread 8 adjacent channels. Stores of only 2 would hold up the whole block."""
    WIDE: gl.constexpr = _regrouped([1, 2, 4], [8, 16], gl.num_warps())
    state = gl.convert_layout(state.to(states.base.dtype.element_ty), _regrouped([1, 2, 16], [8, 4], gl.num_warps()))
    gl.store(_cells(states, slot, head, first_row, WIDE, 32), gl.convert_layout(state, WIDE))
