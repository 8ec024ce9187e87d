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
from plait.delta.portable.records import ring_length

_DIM = D.value
_RECORDS = 16, 32  # the least that the kernel pads a ring to, and the most that a thread's registers hold


def why_not(call: DecodeCall | VerifyCall | CommitCall) -> str | None:
    if call.state.shape[2:] != (_DIM, _DIM):
        return f"the kernel takes keys and values of size {_DIM}, not {call.state.shape[3]} and {call.state.shape[2]}"
    if not describable(call.state) or call.state.stride()[1:3] != (_DIM * _DIM, _DIM):
        return f"the kernel takes a pool whose slots are contiguous and aligned, not strides {call.state.stride()}"
    if ring_length(call) > _RECORDS[1]:
        return f"the kernel takes rings of up to {_RECORDS[1]} records, not {ring_length(call)}"
    return why_not_convolve(call)


def early_blocks(call: DecodeCall | VerifyCall) -> int:
    """About as many as start before the kernel before them ends."""
    return 3 * describe(call.q.device).processors


def is_small(heads: int, processors: int) -> bool:
    """Whether a block for each of a batch's heads would leave processors idle."""
    return heads < processors and not is_batch_invariant()


class Tiles(NamedTuple):
    span: int  # rows of a state for each block
    rows: int  # at a time
    stages: int
    warps: int
    registers: int


def choose_tiles(call: DecodeCall) -> Tiles | None:
    """None for a bare step on an fp32 pool: memory takes the portable kernel's small tiles 3% faster."""
    requests, heads, _ = call.v.shape
    fused = call.conv_state is not None or call.norm_z is not None
    if call.ring_d is not None:
        split = not fused and is_small(requests * heads, describe(call.q.device).processors)
        return Tiles(32 if split else _DIM, 32, 2, 4, 128 if ring_length(call) <= _RECORDS[0] else 255)
    if fused:
        return Tiles(_DIM, 64, 2, 8, 128)
    return None if call.state.dtype == torch.float32 else Tiles(64, 16, 3, 4, 96)


def launch(call: DecodeCall) -> None:
    if (tiles := choose_tiles(call)) is None:
        portable.launch(call)
        return
    (requests, heads, _), key_heads = call.v.shape, call.k.shape[1]
    group, members, flags = heads // key_heads, 1, None
    if call.conv_state is not None:
        members = group if group % 2 else group // 2
        flags = None if group % 2 else call.q.new_empty(requests, key_heads, _DIM, dtype=torch.int64)
    run(
        step_kernel,
        (requests * heads // members * (_DIM // tiles.span),),
        call.q.device,
        *portable.operands_of(call, _RECORDS[0]),
        flags,
        early_blocks(call),
        HEADS=heads,
        GROUP=group,
        NORMALIZE=call.normalize_qk,
        MEMBERS=members,
        ROWS=tiles.span,
        BV=tiles.rows,
        STAGES=tiles.stages,
        num_warps=tiles.warps,
        maxnreg=tiles.registers,
    )
