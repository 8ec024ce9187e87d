"""Brings a chunk's rows into a stage with the copy engine."""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from plait.core.hopper.primitives import row_index, start_copy, unswizzled
from plait.core.portable.descriptors import as_describable
from plait.delta.hopper.stages import C, D, Stage, publish

_BOX_BYTES = gl.constexpr(128)  # of a row. A swizzled tile is stored as strips this wide, one after the other


class Source(NamedTuple):
    """The tokens of one piece and head."""

    q: tma.tensor_descriptor
    k: tma.tensor_descriptor
    v: tma.tensor_descriptor
    g: tma.tensor_descriptor  # KDA's
    row: gl.tensor
    start: gl.tensor
    length: gl.tensor
    head: gl.tensor
    key_head: gl.tensor


def describe_rows(x: Tensor) -> TensorDescriptor:
    """Of x [batch, tokens, heads, D]. Made on the host, it costs a block nothing, but knows no request's end."""
    layout = gl.NVMMASharedLayout(_BOX_BYTES.value, 8 * x.element_size(), 4)
    return TensorDescriptor.from_tensor(
        as_describable(x), [1, C.value, 1, _BOX_BYTES.value // x.element_size()], layout
    )


@gluon.jit
def _copy(
    rows: tma.tensor_descriptor,
    first: gl.tuple,
    tile: gl.shared_memory_descriptor,
    loaded: gl.shared_memory_descriptor,
    PART: gl.constexpr,
) -> None:
    """Starts to fill rows PART * C to (PART + 1) * C of a tile."""
    WIDTH: gl.constexpr = rows.block_shape[3]
    PARTS: gl.constexpr = tile.shape[0] * tile.dtype.primitive_bitwidth // rows.dtype.primitive_bitwidth // C
    boxes = tile._reinterpret(rows.dtype, [PARTS * D // WIDTH, 1, C, 1, WIDTH], rows.layout)
    for strip in gl.static_range(D // WIDTH):
        start_copy(rows, [first[0], first[1], first[2], strip * WIDTH], loaded, boxes.index(strip * PARTS + PART))


@gluon.jit
def start_loading(
    stage: Stage, source: Source, chunk: gl.tensor, PER_CHANNEL: gl.constexpr, QUERIES: gl.constexpr
) -> None:
    BITS: gl.constexpr = 32 + 16 * QUERIES + source.g.dtype.primitive_bitwidth * PER_CHANNEL
    token = source.start + chunk * C
    mbarrier.expect(stage.loaded, C * D * BITS // 8)
    _copy(source.k, (source.row, token, source.key_head), stage.readers, stage.loaded, 0)
    if QUERIES:
        _copy(source.q, (source.row, token, source.key_head), stage.readers, stage.loaded, 1)
    if PER_CHANNEL:
        _copy(source.g, (source.row, token, source.head), stage.writers, stage.loaded, 0)
    _copy(source.v, (source.row, token, source.head), stage.v, stage.loaded, 0)


@gluon.jit
def _clear_from(tile: gl.shared_memory_descriptor, present: gl.tensor) -> None:
    """Swizzling keeps each row of a box in its place, so this need not know what the tile holds."""
    WORDS: gl.constexpr = _BOX_BYTES // 4
    BOXES: gl.constexpr = tile.numel // (2 * C * WORDS)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    boxes = tile._reinterpret(gl.int32, [BOXES, C, WORDS], unswizzled(2))
    for box in range(BOXES):
        boxes.index(box).store(gl.where(row_index(C, LAYOUT) < present, boxes.index(box).load(LAYOUT), 0))


@gluon.jit
def finish_loading(stage: Stage, parity: gl.tensor, present: gl.tensor, PER_CHANNEL: gl.constexpr) -> None:
    """Rows after the `present` ones belong to another request, and might hold NaN."""
    mbarrier.wait(stage.loaded, parity)
    if present < C:
        _clear_from(stage.readers, present)
        _clear_from(stage.v, present)
        if PER_CHANNEL:
            _clear_from(stage.writers, present)
        publish()
