"""Decode of the delta rule on Hopper: launches the kernel."""

from typing import NamedTuple

import torch

from plait.core.backend import is_batch_invariant
from plait.core.portable.descriptors import describable
from plait.core.portable.launch import describe, run
from plait.delta.calls import CommitCall, DecodeCall, VerifyCall
from plait.delta.hopper.stages import D
from plait.delta.hopper.step import step_kernel
from plait.delta.portable import decode as portable
from plait.delta.portable.layer import why_not_convolve
from plait.delta.portable.order import goes_by_slot
from plait.delta.portable.records import ring_length

_DIM = D.value
_EARLY = 3
_RESIDENT = 4  # blocks with a ring that a processor runs at once
_LAST_WAVES = 2
_FEW_HEADS = 8  # for each processor. Below this, a bare step gains more from fewer waves than from smaller blocks
_RECORDS = 16, 32  # the least that the kernel pads a ring to, and the most that a thread's registers hold


def why_not(call: DecodeCall | VerifyCall | CommitCall) -> str | None:
    if call.state.shape[2:] != (_DIM, _DIM):
        return f"the kernel takes keys and values of size {_DIM}, not {call.state.shape[3]} and {call.state.shape[2]}"
    if not describable(call.state) or call.state.stride()[1:3] != (_DIM * _DIM, _DIM):
        return f"the kernel takes a pool whose slots are contiguous and aligned, not strides {call.state.stride()}"
    if ring_length(call) > _RECORDS[1]:
        return f"the kernel takes rings of up to {_RECORDS[1]} records, not {ring_length(call)}"
    return why_not_convolve(call)


def early_blocks(call: DecodeCall | VerifyCall | CommitCall, per_processor: int = _EARLY) -> int:
    """About as many as start before the kernel before them ends."""
    return per_processor * describe(call.state.device).processors


def is_small(heads: int, processors: int) -> bool:
    """Whether a block for each of a batch's heads would leave processors idle."""
    return heads < processors and not is_batch_invariant()


def first_paired(call: DecodeCall, blocks: int) -> int:
    """For `flushes_first`: where the last waves of blocks begin. If all blocks start together, no request is paired."""
    requests, wave = call.v.shape[0], _RESIDENT * describe(call.q.device).processors
    return requests if blocks <= wave else max(0, requests - _LAST_WAVES * wave * requests // blocks)


class Tiles(NamedTuple):
    span: int  # rows of a state for each block
    rows: int  # at a time
    stages: int  # tiles on their way
    warps: int
    registers: int
    early: int = _EARLY  # blocks on each processor that prefetch while the kernel before ends
    ahead_by: int = 0  # a block prefetches for the one that comes this much later


def choose_tiles(call: DecodeCall) -> Tiles:
    heads, processors = call.v.shape[0] * call.v.shape[1], describe(call.q.device).processors
    fused = call.conv_state is not None or call.norm_z is not None
    narrow, per_channel = call.state.element_size() == 2, call.g.dim() == 3
    if call.ring_d is not None:
        span = _DIM
        if not fused and is_small(heads, processors):
            span = 32 if 2 * heads <= processors else 64  # each block of a head loads the ring's keys again
        lean = narrow and not fused and not per_channel  # then a fifth block fits on each processor
        registers = 255 if ring_length(call) > _RECORDS[0] else 96 if lean else 128
        return Tiles(span, 32, 3 if narrow else 2, 4, registers)
    if fused:
        return Tiles(_DIM, 64, 2, 8, 128)
    if narrow:
        return Tiles(64, 16, 3, 4, 80, early=6, ahead_by=256)
    if processors <= heads < _FEW_HEADS * processors and not is_batch_invariant():
        return Tiles(64, 16, 4, 4, 128, early=4)
    return Tiles(32, 16, 2, 4, 96, early=6)


def launch(call: DecodeCall) -> None:
    (requests, heads, _), key_heads = call.v.shape, call.k.shape[1]
    tiles, by_slot = choose_tiles(call), goes_by_slot(call)
    turns = call.state.shape[0] if by_slot else requests
    group, members, flags = heads // key_heads, 1, None
    if call.conv_state is not None:
        members = group if group % 2 else group // 2
        flags = None if group % 2 else call.q.new_empty(requests, key_heads, _DIM, dtype=torch.int64)
    blocks = turns * heads // members * (_DIM // tiles.span)
    run(
        step_kernel,
        (blocks,),
        call.q.device,
        *portable.operands_of(call, _RECORDS[0]),
        flags,
        requests,
        first_paired(call, blocks),
        early_blocks(call, tiles.early),
        HEADS=heads,
        GROUP=group,
        NORMALIZE=call.normalize_qk,
        MEMBERS=members,
        ROWS=tiles.span,
        BV=tiles.rows,
        STAGES=tiles.stages,
        AHEAD_BY=tiles.ahead_by,
        BY_SLOT=by_slot,
        num_warps=tiles.warps,
        maxnreg=tiles.registers,
    )
