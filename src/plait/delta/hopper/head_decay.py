"""GDN's decayer. It finds a chunk's products, decays them, and leaves them in the stage for a solver.

It multiplies q and k as they come. Their lengths and decays go into the rows and columns of the small results.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from plait.core.hopper.primitives import accumulator, for_columns, for_rows, relabel, sync_warps
from plait.delta.hopper.lengths import are_keys, measure, start_products
from plait.delta.hopper.loads import Source, finish_loading
from plait.delta.hopper.solve import note_products, workspace_in
from plait.delta.hopper.stages import C, D, Stage, publish, stage_of, step_on

_SMALL = gl.constexpr(accumulator(C.value))


@gluon.jit
def _bring_near_unit_length(stage: Stage, units: gl.tensor) -> None:
    """Scales fp16 readers by powers of two, lest their updates leave its range. The stage keeps the rest of `units`."""
    powers = (units.to(gl.int32, bitcast=True) & 0x7F800000).to(gl.float32, bitcast=True)
    rows = stage.readers.load(accumulator(D)).to(gl.float32) * relabel(powers, accumulator(D))
    stage.readers.store(rows.to(gl.float16))
    stage.units.store((units / powers).reshape([2 * C]))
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
            _bring_near_unit_length(stage, units)
        else:
            sync_warps()
        mbarrier.arrive(stage.decayed)
        index, parity = step_on(ring, index, parity, 1)
