"""Brings a chunk's rows into a stage with the copy engine."""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from plait.core.hopper.primitives import reinterpret, row_index, start_copy, swizzled, unswizzled
from plait.core.portable.views import View, fetch
from plait.delta.hopper.stages import STRIP, STRIPS, C, D, Stage, publish

_BOX_BYTES = gl.constexpr(128)  # of a row. A swizzled tile is stored as strips this wide, one after the other


class Source(NamedTuple):
    """The tokens of one run and head."""

    q: tma.tensor_descriptor
    k: tma.tensor_descriptor
    v: tma.tensor_descriptor
    g: tma.tensor_descriptor  # KDA's
    row: gl.tensor
    value_row: gl.tensor
    start: gl.tensor
    length: gl.tensor
    head: gl.tensor
    key_head: gl.tensor
    first_value: gl.tensor
    is_halved: gl.tensor


def describe_rows(x: Tensor, width: int = D.value) -> TensorDescriptor:
    """A chunk of x [batch, tokens, heads, D]. Made on the host, it costs a block nothing but knows no request's end."""
    layout = gl.NVMMASharedLayout(_BOX_BYTES.value, 8 * x.element_size(), 4)
    return TensorDescriptor.from_tensor(x, [1, C.value, 1, width], layout)


def describe_strip(x: Tensor) -> TensorDescriptor:
    return describe_rows(x, _BOX_BYTES.value // x.element_size())


@gluon.jit
def _as_boxes(tile: gl.shared_memory_descriptor, rows: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    WIDTH: gl.constexpr = rows.block_shape[3]
    COUNT: gl.constexpr = tile.numel * 16 // rows.dtype.primitive_bitwidth // (C * WIDTH)
    LAYOUT: gl.constexpr = rows.layout
    return reinterpret(tile, rows.dtype, [COUNT, 1, C, 1, WIDTH], LAYOUT)


@gluon.jit
def load_chunk(stage: Stage, source: Source, offset: gl.tensor, PER_CHANNEL: gl.constexpr) -> None:
    ROW_BYTES: gl.constexpr = 4 * D + 2 * stage.v.shape[1] + D * source.g.dtype.primitive_bitwidth // 8 * PER_CHANNEL
    row, token = source.row, source.start + offset
    readers, values = _as_boxes(stage.readers, source.k), _as_boxes(stage.v, source.v)
    if PER_CHANNEL:
        mbarrier.expect(stage.loaded, C * ROW_BYTES)
    else:
        mbarrier.expect(stage.loaded, C * ROW_BYTES, ~source.is_halved)
        mbarrier.expect(stage.loaded, C * (ROW_BYTES - _BOX_BYTES), source.is_halved)
    for strip in gl.static_range(STRIPS):  # each has the keys above the queries
        first = [row, token, source.key_head, strip * STRIP]
        start_copy(source.k, first, stage.loaded, readers.index(2 * strip))
        start_copy(source.q, first, stage.loaded, readers.index(2 * strip + 1))
    if PER_CHANNEL:
        start_copy(source.g, [row, token, source.head, 0], stage.loaded, _as_boxes(stage.writers, source.g).index(0))
    start_copy(source.v, [source.value_row, token, source.head, source.first_value], stage.loaded, values.index(0))
    if not PER_CHANNEL:
        second = [source.value_row, token, source.head, STRIP]
        start_copy(source.v, second, stage.loaded, values.index(1), ~source.is_halved)


@gluon.jit
def fetch_scalars(x: View, source: Source, token: gl.tensor) -> gl.tensor:
    """Beta, or GDN's g. They are too small for the copy engine."""
    return fetch(x, (source.row, source.start + token, source.head), token < source.length)


@gluon.jit
def raw_gates(stage: Stage, DTYPE: gl.constexpr) -> gl.shared_memory_descriptor:
    """KDA's g [C, D], which arrives where the writers will go."""
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    return reinterpret(stage.writers, DTYPE, [32 // BITS, C, D], swizzled(D, BITS)).index(0)


@gluon.jit
def _clear_from(tile: gl.shared_memory_descriptor, present: gl.tensor, FILL: gl.constexpr) -> None:
    """Swizzling keeps each row of a box in its place, so this need not know what the tile holds."""
    WORDS: gl.constexpr = _BOX_BYTES // 4
    BOXES: gl.constexpr = tile.numel // (2 * C * WORDS)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    boxes = reinterpret(tile, gl.int32, [BOXES, C, WORDS], unswizzled(2))
    for box in range(BOXES):
        boxes.index(box).store(gl.where(row_index(C, LAYOUT) < present, boxes.index(box).load(LAYOUT), FILL))


@gluon.jit
def finish_loading(stage: Stage, parity: gl.tensor, present: gl.tensor, NO_GATE: gl.constexpr) -> None:
    """Rows after the `present` ones belong to another request, and might hold NaN. KDA's g gets the word `NO_GATE`."""
    mbarrier.wait(stage.loaded, parity)
    if present < C:
        _clear_from(stage.readers, present, 0)
        _clear_from(stage.v, present, 0)
        if NO_GATE is not None:
            _clear_from(stage.writers, present, NO_GATE)
        publish()
