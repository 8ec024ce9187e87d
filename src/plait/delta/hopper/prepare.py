"""KDA's warpgroup that runs ahead of the state and solves each chunk, once its rows are decayed."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from plait.core.hopper.primitives import (
    accumulator,
    axis_index,
    for_columns,
    for_rows,
    reinterpret,
    sync_warps,
    two_parts,
    unswizzled,
)
from plait.delta.hopper.channel_products import decayed_products
from plait.delta.hopper.lengths import are_keys
from plait.delta.hopper.loads import Source, fetch_scalars
from plait.delta.hopper.solve import Workspace, allocate_workspace, solve
from plait.delta.hopper.stages import READER_SHIFT, STATE_SHIFT, C, D, Stage, publish, stage_of, step_on
from plait.delta.portable.gates import Gates, step_size

_SMALL = gl.constexpr(accumulator(C.value))
_BATCH = gl.constexpr(4)  # chunks whose beta is fetched at once: one to a warp
_TOKENS = gl.constexpr(gl.BlockedLayout([1, 1, 1], [1, 1, 32], [4, 1, 1], [2, 1, 0]))  # [chunk, key or query, token]


class Notes(NamedTuple):
    """Where the warps exchange results."""

    beta: gl.shared_memory_descriptor  # of a batch of chunks, for the keys and again for the queries
    space: Workspace


@gluon.jit
def allocate_notes() -> Notes:
    return Notes(gl.allocate_shared_memory(gl.float32, [_BATCH, 2 * C], unswizzled(2)), allocate_workspace())


@gluon.jit
def _batch_tokens(offset: gl.tensor) -> gl.tensor:
    return offset + axis_index(_BATCH, 0, _TOKENS) * C + axis_index(C, 2, _TOKENS)


@gluon.jit
def prepare_chunks(
    ring: Stage,
    notes: Notes,
    source: Source,
    gates: Gates,
    scale: gl.tensor,
    NORMALIZE: gl.constexpr,
    MILD: gl.constexpr,
) -> None:
    TIGHT: gl.constexpr = ring.v.shape[2] == D  # beside two scans, hoisted addresses would spill
    raw_beta = fetch_scalars(gates.beta, source, _batch_tokens(0))
    is_key = are_keys()

    index, parity, turn = 0, 0, 0
    for offset in tl.range(0, source.length, C, disable_licm=TIGHT):
        if turn == 0:
            batch = gl.where(_batch_tokens(offset) < source.length, step_size(gates, raw_beta.to(gl.float32)), 0.0)
            notes.beta.store(gl.broadcast(batch, axis_index(2, 1, _TOKENS))[0].reshape([_BATCH, 2 * C]))
            raw_beta = fetch_scalars(gates.beta, source, _batch_tokens(offset + _BATCH * C))
            sync_warps()
        stage = stage_of(ring, index)
        beta = reinterpret(notes.beta, gl.float32, [_BATCH, 2 * C], unswizzled(1)).index(turn)
        mbarrier.wait(stage.decayed, parity)
        products = decayed_products(ring, index, notes.space, MILD)
        lengths = 1.0 if NORMALIZE else for_rows(stage.lengths, _SMALL)

        products *= gl.where(is_key, -for_rows(beta, _SMALL) * lengths * lengths, 1.0)
        lengths *= gl.where(is_key, 1.0, scale)
        factors = 2.0 ** (STATE_SHIFT - READER_SHIFT) * gl.where(is_key, -lengths, lengths)
        stage.factors.store(factors.reshape([2 * C]))
        solved = solve(products, notes.space)
        solved = solved * gl.where(is_key, 2.0**-STATE_SHIFT, lengths) * for_columns(beta.slice(0, C), _SMALL)
        if not NORMALIZE:
            solved *= for_columns(stage.lengths.slice(0, C), _SMALL)
        most, rest = two_parts(solved, stage.solved.dtype)
        stage.solved.store(most)
        stage.solved_rest.store(rest)
        publish()
        mbarrier.arrive(stage.ready)
        index, parity = step_on(ring, index, parity, 1)
        turn = (turn + 1) & (_BATCH - 1)
