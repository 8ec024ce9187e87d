"""Tables of bf16 factors, one for each block of tokens and channel, laid out for the threads of a left operand."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import reinterpret, relabel, unswizzled
from plait.delta.hopper.stages import BLOCKS, STRIP, STRIPS


@gluon.jit
def _reordered(x: gl.tensor) -> gl.tensor:
    """Puts the channels that a thread has of a left operand side by side, or back. That makes its loads wide."""
    return x.reshape([x.numel // 32, 4, 4, 2]).permute([0, 2, 1, 3]).reshape(x.shape)


@gluon.jit
def _entries(table: gl.shared_memory_descriptor, SIZE: gl.constexpr) -> gl.shared_memory_descriptor:
    return reinterpret(table, gl.bfloat16, [table.numel // SIZE, SIZE], unswizzled(1))


@gluon.jit
def note_factors(table: gl.shared_memory_descriptor, factors: gl.tensor) -> None:
    """Stores factors [block, kind, channel] as [kind, strip, block, channel]."""
    factors = factors.reshape([BLOCKS, factors.shape[1], STRIPS, STRIP]).permute([1, 2, 0, 3])
    _entries(table, factors.numel).index(0).store(_reordered(factors.reshape([factors.numel])))


@gluon.jit
def look_up(
    table: gl.shared_memory_descriptor, entry: gl.tensor, COUNT: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """The factors [block, 1, channel] of one strip and kind, for rows [block, token, channel] in LAYOUT."""
    SIZE: gl.constexpr = COUNT * STRIP
    stored = _reordered(gl.zeros([COUNT, STRIP], gl.bfloat16, gl.SliceLayout(1, LAYOUT)).reshape([SIZE]))
    factors = _reordered(_entries(table, SIZE).index(entry).load(stored.type.layout)).reshape([COUNT, STRIP])
    return relabel(factors, gl.SliceLayout(1, LAYOUT))[:, None, :]
