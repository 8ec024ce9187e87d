"""Brings beta, and GDN's g, from global memory into a preparer's notes, for several of its chunks at once."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import axis_index, reinterpret, unswizzled
from plait.core.portable.views import View, fetch
from plait.delta.hopper.loads import Source
from plait.delta.hopper.stages import C

BATCH = gl.constexpr(4)  # a chunk to a warp
_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 1, 1], [1, 1, 32], [4, 1, 1], [2, 1, 0]))  # [chunk, copy, token]


@gluon.jit
def batch_tokens(offset: gl.tensor, STRIDE: gl.constexpr) -> gl.tensor:
    return offset + axis_index(BATCH, 0, _LAYOUT) * STRIDE + axis_index(C, 2, _LAYOUT)


@gluon.jit
def fetch_scalars(x: View, source: Source, offset: gl.tensor, STRIDE: gl.constexpr) -> gl.tensor:
    token = batch_tokens(offset, STRIDE)
    return fetch(x, (source.row, source.start + token, source.head), token < source.length)


@gluon.jit
def note_scalars(batch: gl.shared_memory_descriptor, x: gl.tensor) -> None:
    """Stores each value twice: for its key and for its query."""
    batch.store(gl.broadcast(x, axis_index(2, 1, _LAYOUT))[0].reshape([BATCH, 2 * C]))


@gluon.jit
def scalars_of(batch: gl.shared_memory_descriptor, turn: gl.tensor) -> gl.shared_memory_descriptor:
    return reinterpret(batch, gl.float32, [BATCH, 2 * C], unswizzled(1)).index(turn)
