"""GDN's decayer. It finds a chunk's products, decays them, and leaves them in the stage for a solver.

It multiplies q and k as they come. Their lengths and decays go into the rows and columns of the small results.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from plait.core.hopper.primitives import accumulator, for_columns, for_rows, sync_warps
from plait.delta.hopper.lengths import are_keys, measure, start_products
from plait.delta.hopper.loads import Source, finish_loading
from plait.delta.hopper.solve import note_products, workspace_in
from plait.delta.hopper.stages import C, Stage, publish, stage_of, step_on

_SMALL = gl.constexpr(accumulator(C.value))
_KEYS = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [0, 1]))  # a thread has part of one key
_EXPONENT, _ONE = gl.constexpr(0x7F800000), gl.constexpr(0x3F800000)  # as bits of fp32


@gluon.jit
def _bring_keys_near_unit_length(stage: Stage) -> None:
    """Scales fp16 keys by powers of two, lest their updates leave its range. The stage keeps the rest of `units`."""
    keys, key_units = stage.readers.slice(0, C), stage.units.slice(0, C)
    units = for_rows(key_units, _KEYS)
    exponents = gl.minimum(units, 2.0**15).to(gl.int32, bitcast=True) & _EXPONENT
    keys.store(keys.load(_KEYS) * exponents.to(gl.float32, bitcast=True).to(gl.float16))
    key_units.store((units * (2 * _ONE - exponents).to(gl.float32, bitcast=True)).reshape([C]))
    publish()


@gluon.jit
def decay_products(ring: Stage, source: Source, NORMALIZE: gl.constexpr) -> None:
    is_key = are_keys()
    index, parity = 0, 0
    for offset in range(0, source.length, C):
        stage = stage_of(ring, index)
        finish_loading(stage, parity, source.length - offset, None)
        beta = for_rows(stage.beta, _SMALL)
        falls = gl.exp2(for_rows(stage.sums, _SMALL) - for_columns(stage.sums.slice(0, C), _SMALL))
        products, units, lengths = measure(start_products(stage), is_key, stage, NORMALIZE)
        stage.units.store(units.reshape([2 * C]))
        products = products * falls * (gl.where(is_key, -beta * lengths * lengths, 1.0) * units)
        note_products(products * for_columns(stage.units.slice(0, C), _SMALL), workspace_in(stage))
        if stage.readers.dtype == gl.float16:
            _bring_keys_near_unit_length(stage)
        else:
            sync_warps()
        mbarrier.arrive(stage.decayed)
        index, parity = step_on(ring, index, parity, 1)
