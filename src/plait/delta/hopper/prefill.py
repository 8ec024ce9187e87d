"""Prefill of the delta rule on Hopper: decides how long requests are split, and launches the kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from plait.core.backend import is_batch_invariant
from plait.core.portable.descriptors import as_describable, describable, empty_describable
from plait.core.portable.launch import Launch, ceil_div, describe, run
from plait.core.portable.ragged import count_requests, count_tiles
from plait.core.portable.views import pool_view, view
from plait.delta.calls import SNAPSHOT_TOKENS, PrefillCall
from plait.delta.hopper.fused import fused_kernel
from plait.delta.hopper.join import allocate_pieces, chain_launch, correct_launch
from plait.delta.hopper.loads import describe_rows, describe_strip
from plait.delta.hopper.plan import FIELDS, FILL_TOKENS, plan_kernel
from plait.delta.hopper.stages import D
from plait.delta.portable import prefill as portable
from plait.delta.portable.gates import gates_of, is_per_channel
from plait.delta.portable.states import states_of

_DIM = D.value
_MILDEST_BOUND = -5.0  # a gate that stays above it keeps every chunk's decay within the range of bf16
_completed: set[object] = set()  # compiled kernels whose companions are compiled too


class Split(NamedTuple):
    span: int  # the tokens in a piece
    longest_whole: int  # longer requests are split
    later_pieces: int  # the most that the batch can have, besides each request's first


def why_not(call: PrefillCall) -> str | None:
    if (call.k.shape[3], call.v.shape[3]) != (_DIM, _DIM):
        return f"the kernel takes keys and values of size {_DIM}, not {call.k.shape[3]} and {call.v.shape[3]}"
    if call.q.dtype not in (torch.bfloat16, torch.float16):
        return f"the kernel takes bfloat16 and float16, not {call.q.dtype}"
    return None


def shortest_span(group: int) -> int:
    """Shorter pieces would gain little, and their carries would take more memory than their q and k."""
    return max(512, 448 * group)


def choose_split(batch: int, tokens: int, heads: int, group: int, processors: int, rerun: bool) -> Split:
    """Cuts the batch's tokens so that every processor has a run. Every piece but the first has two.

    That pays from one and a half pieces on. With `rerun`, the runs take two rounds and the reruns a third, which
    only pays beyond three pieces.
    """
    share = processors // heads
    pieces = max(1, share + 1 if rerun else (share + 1) // 2)
    span = max(shortest_span(group), ceil_div(batch * tokens, pieces * SNAPSHOT_TOKENS) * SNAPSHOT_TOKENS)
    longest_whole = 3 * span if rerun else 3 * span // 2
    if is_batch_invariant() or tokens <= longest_whole:
        return Split(1, tokens, 0)
    return Split(span, longest_whole, (batch * tokens - 1) // span)


def has_room_for_halves(runs: int, processors: int) -> bool:
    """Whether each run gets two blocks, with half of the values each. That is faster, and changes no bit."""
    return 2 * runs <= processors


def _make_plan(call: PrefillCall, out: Tensor, split: Split, rerun: bool) -> tuple[Tensor, Tensor | None]:
    """(the table of runs, that of reruns)"""
    _, tokens, heads, _ = call.v.shape
    requests = count_requests(call.cu_seqlens, call.v)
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
        0 if call.state is None else call.state.shape[0],
        call.pad_slot,
        0 if call.chunk_states is None else call.chunk_states.shape[0],
        V=_DIM,
    )
    return table, reruns


def _launch_into(call: PrefillCall, out: Tensor) -> None:
    batch, tokens, heads, _ = call.v.shape
    device, group, processors = out.device, heads // call.k.shape[2], describe(out.device).processors
    # Correcting the states within a piece would take a transition for each, so such pieces are run again instead.
    rerun = call.chunk_states is not None or call.snapshot_states is not None
    span, _, later_pieces = split = choose_split(batch, tokens, heads, group, processors, rerun)
    table, reruns = _make_plan(call, out, split, rerun)

    pieces = allocate_pieces(out, later_pieces, span, corrected=not rerun)
    q, k, gates, per_channel = describe_strip(call.q), describe_strip(call.k), gates_of(call), is_per_channel(call)
    g, gates = (describe_rows(call.g), gates._replace(g=None)) if per_channel else (k, gates)
    # What only the plan reads is left out, so that it compiles no further variant.
    states = states_of(call._replace(slots=None, has_state=None, snapshot_chunk=None, compute_padding=False), pool_view)
    mild = not per_channel or (call.lower_bound is not None and call.lower_bound >= _MILDEST_BOUND)

    def runs(entries: Tensor, halves: bool) -> Launch:
        v = describe_strip(call.v) if halves else describe_rows(call.v)
        arguments = (entries, q, k, v, g, gates, view(out), states, pieces, call.scale, heads, group)
        options = {"NORMALIZE": call.normalize_qk, "MILD": mild, "num_warps": 4}
        return Launch(fused_kernel, len(entries) * heads * (1 + halves), arguments, options)

    def joins() -> list[Launch]:
        chain = chain_launch(table, pieces.carries, states.pool if call.update_state else None, later_pieces, heads)
        if reruns is not None:
            return [chain, runs(reruns, has_room_for_halves(later_pieces * heads, processors))]
        return [chain, correct_launch(table, pieces, view(out), later_pieces, heads, span)]

    halves = has_room_for_halves(len(table) * heads, processors)
    compiled = runs(table, halves).run(device)
    for join in joins() if later_pieces else ():
        join.run(device)
    if compiled is not None and compiled not in _completed:  # then no other length has to wait for the compiler
        for other in (runs(table, not halves), *joins()):
            other.compile(device)
        _completed.add(compiled)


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
