"""GDN's warp that brings each chunk's gates into its stage, with a token to a lane."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from plait.core.hopper.primitives import column_index, pick, row_index, running_sum, sync_warps
from plait.core.portable.numerics import LOG2_E
from plait.delta.hopper.loads import Source, fetch_scalars
from plait.delta.hopper.stages import C, Stage, stage_of, step_on
from plait.delta.portable.gates import Gates, bounded, log_decay, step_size

_LANES = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [1, 1], [1, 0]))  # [key or query, token]


@gluon.jit
def _for_both(x: gl.tensor) -> gl.tensor:
    """Each token's value for its key and for its query."""
    return gl.broadcast(x, row_index(2, _LANES))[0].reshape([2 * C])


@gluon.jit
def gate_chunks(ring: Stage, source: Source, gates: Gates, scale: gl.tensor) -> None:
    token = column_index(C, _LANES)
    raw_beta, raw_g = fetch_scalars(gates.beta, source, token), fetch_scalars(gates.g, source, token)
    signs = gl.where(row_index(2, _LANES) == 0, -1.0, scale)

    index, parity = 0, 0
    for offset in range(0, source.length, C):
        inside = offset + token < source.length
        beta = gl.where(inside, step_size(gates, raw_beta.to(gl.float32)), 0.0)
        g = gl.where(inside, bounded(log_decay(gates, raw_g.to(gl.float32), source.head, 0, True)), 0.0)
        raw_beta = fetch_scalars(gates.beta, source, offset + C + token)
        raw_g = fetch_scalars(gates.g, source, offset + C + token)
        sums = running_sum(g * LOG2_E, 1)
        whole = pick(sums, token == C - 1, 1)

        stage = stage_of(ring, index)
        mbarrier.wait(stage.free, parity ^ 1)  # which passes at once on the first lap
        stage.beta.store(_for_both(beta))
        stage.sums.store(_for_both(sums))
        stage.factors.store(_for_both(gl.exp2(sums) * signs))
        stage.to_end.store(gl.exp2(whole[:, None] - sums).reshape([C]))
        stage.decay.store(gl.exp2(whole))
        sync_warps()
        mbarrier.arrive(stage.loaded)
        index, parity = step_on(ring, index, parity, 1)
