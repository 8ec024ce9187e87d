"""Decode of the delta rule on Hopper: launches the kernel."""

import math

from plait.core.portable.descriptors import describable
from plait.core.portable.launch import describe, run
from plait.delta.calls import CommitCall, DecodeCall, VerifyCall
from plait.delta.hopper.stages import D
from plait.delta.hopper.step import step_kernel
from plait.delta.portable.decode import operands_of
from plait.delta.portable.layer import why_not_convolve
from plait.delta.portable.records import ring_length

_DIM = D.value
_RECORDS = 16, 32  # the least that the kernel pads a ring to, and the most that a thread's registers hold
EARLY = 0
BIG_ROWS = 128
SMALL = 1
MAXNREG = None
WARPS = 4
BV = 32
STAGES = 2
EARLY_ROWS = 32
ONCE = 2


def why_not(call: DecodeCall | VerifyCall | CommitCall) -> str | None:
    if call.state.shape[2:] != (_DIM, _DIM):
        return f"the kernel takes keys and values of size {_DIM}, not {call.state.shape[3]} and {call.state.shape[2]}"
    if not describable(call.state) or call.state.stride()[1:3] != (_DIM * _DIM, _DIM):
        return f"the kernel takes a pool whose slots are contiguous and aligned, not strides {call.state.stride()}"
    if ring_length(call) > _RECORDS[1]:
        return f"the kernel takes rings of up to {_RECORDS[1]} records, not {ring_length(call)}"
    return why_not_convolve(call)


def is_small(heads: int, processors: int) -> bool:
    """Whether a block for each of a batch's heads would leave processors idle."""
    return heads < processors * SMALL


def launch(call: DecodeCall) -> None:
    requests, heads, _ = call.v.shape
    key_heads, processors = call.k.shape[1], describe(call.q.device).processors
    whole = call.conv_state is not None or call.norm_z is not None
    rows = _DIM if whole else _DIM // 4 if is_small(requests * heads, processors) else BIG_ROWS
    run(
        step_kernel,
        (requests * (heads if call.conv_state is None else key_heads) * (_DIM // rows),),
        call.q.device,
        *operands_of(call, _RECORDS[0]),
        int(EARLY * processors),
        HEADS=heads,
        GROUP=heads // key_heads,
        NORMALIZE=call.normalize_qk,
        ROWS=rows,
        AT_ONCE=1 if call.conv_state is None or call.ring_d is not None else math.gcd(heads // key_heads, ONCE),
        BV=min(BV, rows),
        STAGES=STAGES,
        EARLY_ROWS=EARLY_ROWS,
        num_warps=4 if call.ring_d is not None else WARPS,
        maxnreg=MAXNREG,
    )
