"""Verify on Hopper: launches the kernels."""

import torch

from plait.core.portable.launch import describe, padded, run
from plait.delta.calls import MAX_DRAFTS, VerifyCall
from plait.delta.hopper import decode
from plait.delta.hopper.tree import tree_kernel
from plait.delta.portable import commit
from plait.delta.portable.decode import operands_of
from plait.delta.portable.verify import tree_operands_of


def why_not(call: VerifyCall) -> str | None:
    if call.q.dtype not in (torch.bfloat16, torch.float16):
        return f"the kernel takes bfloat16 and float16, not {call.q.dtype}"
    if call.cu_seqlens is not None:
        return "the kernel takes dense drafts, without cu_seqlens"
    return decode.why_not(call)


def launch(call: VerifyCall) -> None:
    requests, drafts, heads, _ = call.v.shape
    small = decode.is_small(requests * heads, describe(call.q.device).processors)
    run(
        tree_kernel,
        (requests * heads if drafts else 0,),
        call.q.device,
        *operands_of(call, MAX_DRAFTS),
        *tree_operands_of(call),
        decode.early_blocks(call),
        HEADS=heads,
        GROUP=heads // call.k.shape[2],
        NORMALIZE=call.normalize_qk,
        N=padded(drafts, 4),
        STAGES=2 if small else 1,
        num_warps=4,
    )
    if call.snapshots is not None:
        commit.launch(call.snapshot_call())
