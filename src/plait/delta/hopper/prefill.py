"""Prefill of the delta rule on Hopper: launches the kernels."""

import torch
from torch import Tensor

from plait.core.portable.descriptors import as_describable, describable, empty_describable
from plait.core.portable.launch import Launch, compile_companions, describe, run
from plait.core.portable.ragged import count_requests, count_tiles
from plait.core.portable.views import pool_view, view
from plait.delta.calls import PrefillCall
from plait.delta.hopper.fused import fused_kernel
from plait.delta.hopper.join import allocate_pieces, chain_launch, correct_launch
from plait.delta.hopper.loads import describe_rows, describe_strip
from plait.delta.hopper.plan import FIELDS, FILL_TOKENS, plan_kernel
from plait.delta.hopper.split import Split, choose_split, paired_entries
from plait.delta.hopper.stages import D
from plait.delta.portable import prefill as portable
from plait.delta.portable.gates import gates_of, is_per_channel
from plait.delta.portable.states import states_of

_DIM = D.value
_MILDEST_BOUND = -5.0  # a gate that stays above it keeps every chunk's decay within the range of bf16


def why_not(call: PrefillCall) -> str | None:
    if (call.k.shape[3], call.v.shape[3]) != (_DIM, _DIM):
        return f"the kernel takes keys and values of size {_DIM}, not {call.k.shape[3]} and {call.v.shape[3]}"
    if call.q.dtype not in (torch.bfloat16, torch.float16):
        return f"the kernel takes bfloat16 and float16, not {call.q.dtype}"
    return None


def make_plan(
    call: PrefillCall, out: Tensor, requests: int, split: Split, rerun: bool, share: int
) -> tuple[Tensor, Tensor | None]:
    """(the table of runs, that of reruns)"""
    _, tokens, heads, _ = call.v.shape
    table = call.q.new_empty(2 * split.later_pieces + requests, FIELDS.value, dtype=torch.int32)
    reruns = table.new_empty(split.later_pieces, FIELDS.value) if rerun else None
    run(
        plan_kernel,
        (split.later_pieces + requests + count_tiles(call.cu_seqlens, call.v, FILL_TOKENS.value),),
        out.device,
        table,
        reruns,
        view(out),
        view(call.cu_seqlens),
        states_of(call),
        requests,
        tokens,
        heads,
        *split,
        share,
        0 if call.state is None else call.state.shape[0],
        call.pad_slot,
        0 if call.chunk_states is None else call.chunk_states.shape[0],
        V=_DIM,
    )
    return table, reruns


def _launch_into(call: PrefillCall, out: Tensor) -> None:
    batch, tokens, heads, _ = call.v.shape
    device, group, share = out.device, heads // call.k.shape[2], describe(out.device).processors // heads
    requests, per_channel = count_requests(call.cu_seqlens, call.v), is_per_channel(call)
    mixes = not per_channel  # KDA's two kinds of block would not fit the instruction cache together
    # Correcting the states within a piece would take a transition for each, so such pieces are run again instead.
    rerun = call.chunk_states is not None or call.snapshot_states is not None
    _, span, _, later_pieces = split = choose_split(batch, tokens, requests, share, group, rerun, mixes)
    table, reruns = make_plan(call, out, requests, split, rerun, share * mixes)
    if requests == 0:  # the plan has filled the output
        return

    pieces = allocate_pieces(out, later_pieces, span, corrected=not rerun)
    q, k, gates = describe_strip(call.q), describe_strip(call.k), gates_of(call)
    g, gates = (describe_rows(call.g), gates._replace(g=None)) if per_channel else (k, gates)
    # What only the plan reads is left out, so that it compiles no further variant.
    states = states_of(call._replace(slots=None, has_state=None, snapshot_chunk=None, compute_padding=False), pool_view)
    mild = not per_channel or (call.lower_bound is not None and call.lower_bound >= _MILDEST_BOUND)

    def runs(entries: Tensor, paired: range) -> Launch:
        v = describe_rows(call.v) if per_channel and not paired else describe_strip(call.v)
        arguments = (entries, q, k, v, g, gates, view(out), states, pieces, call.scale, heads, group)
        blocks, values = (len(entries) + len(paired)) * heads, _DIM // 2 if per_channel and paired else _DIM
        options = {"VALUES": values, "NORMALIZE": call.normalize_qk, "MILD": mild, "num_warps": 4}
        return Launch(fused_kernel, blocks, (*arguments, paired.start, len(paired)), options)

    def joins() -> list[Launch]:
        chain = chain_launch(table, pieces.carries, states.pool if call.update_state else None, later_pieces, heads)
        if reruns is not None:
            return [chain, runs(reruns, paired_entries(len(reruns), 0, share, mixes))]
        return [chain, correct_launch(table, pieces, view(out), later_pieces, heads, span)]

    compiled = runs(table, paired_entries(len(table), requests, share, mixes)).run(device)
    for join in joins() if later_pieces else []:
        join.run(device)
    compile_companions(compiled, lambda: (runs(table, range(1)), runs(table, range(0)), *joins()), device)


def launch(call: PrefillCall) -> None:
    if call.v.numel() == 0:  # descriptors cannot be empty, and there are at most snapshots to copy
        portable.launch(call)
        return
    q, k, v = map(as_describable, (call.q, call.k, call.v))
    g = as_describable(call.g) if is_per_channel(call) else call.g
    out = call.out if describable(call.out) else empty_describable(call.out)
    _launch_into(call._replace(q=q, k=k, v=v, g=g), out)
    if out is not call.out:
        call.out.copy_(out)
