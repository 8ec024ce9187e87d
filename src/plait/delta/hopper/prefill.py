"""Prefill of the delta rule on Hopper: decides how long requests are split, and launches the kernels."""

from typing import NamedTuple

import torch
import triton.language as tl

from plait.core.backend import is_batch_invariant
from plait.core.portable.descriptors import describable, empty_describable
from plait.core.portable.launch import ceil_div, describe, run
from plait.core.portable.ragged import count_requests, count_tiles
from plait.core.portable.views import pool_view, view
from plait.delta.calls import SNAPSHOT_TOKENS, PrefillCall
from plait.delta.hopper.fused import fused_kernel
from plait.delta.hopper.join import chain_kernel, correct_kernel
from plait.delta.hopper.loads import describe_rows
from plait.delta.hopper.plan import CARRIES, FIELDS, FILL_TOKENS, plan_kernel
from plait.delta.hopper.stages import D
from plait.delta.portable.gates import gates_of, is_per_channel
from plait.delta.portable.states import states_of

_DIM = D.value
_MILDEST_BOUND = -5.0
_CHAIN_ROWS = 16
_CORRECTED_TOKENS = 512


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


def choose_split(batch: int, tokens: int, heads: int, group: int, processors: int, rerun: bool) -> Split:
    """Cuts the batch's tokens so that every processor has a run. Every piece but the first has two.

    With `rerun`, the pieces' runs take two rounds and their reruns a third, which only pays from four pieces on.
    """
    share = processors // heads
    pieces = max(1, share + 1 if rerun else (share + 1) // 2)
    # Shorter pieces would gain little, and their carries would take more memory than their q and k.
    span = max(512, 448 * group, ceil_div(batch * tokens, pieces * SNAPSHOT_TOKENS) * SNAPSHOT_TOKENS)
    longest_whole = 3 * span if rerun else span
    if is_batch_invariant() or tokens <= longest_whole:
        return Split(1, tokens, 0)
    return Split(span, longest_whole, (batch * tokens - 1) // span)


def launch(call: PrefillCall) -> None:
    batch, tokens, heads, _ = call.v.shape
    device, requests, group = call.q.device, count_requests(call.cu_seqlens, call.v), heads // call.k.shape[2]
    # Correcting the states within a piece would take a transition for each, so their pieces are run again instead.
    rerun = call.chunk_states is not None or call.snapshot_states is not None
    split = choose_split(batch, tokens, heads, group, describe(device).processors, rerun)
    span, _, later_pieces = split
    table = call.q.new_empty(2 * later_pieces + requests, FIELDS.value, dtype=torch.int32)
    reruns = table.new_empty(later_pieces, FIELDS.value) if rerun else None
    out = call.out if describable(call.out) else empty_describable(call.out)
    states = states_of(call, pool_view)
    run(
        plan_kernel,
        (later_pieces + requests + count_tiles(call.cu_seqlens, call.v, FILL_TOKENS.value),),
        device,
        table,
        reruns,
        view(out),
        view(call.cu_seqlens),
        states,
        requests,
        tokens,
        heads,
        *split,
        0 if call.state is None else call.state.shape[0],
        call.pad_slot,
        0 if call.chunk_states is None else call.chunk_states.shape[0],
        V=_DIM,
    )

    carries = pool_view(call.q.new_empty(CARRIES.value * later_pieces, heads, _DIM, _DIM, dtype=torch.float32))
    readouts = view(out.new_empty(0 if rerun else later_pieces, span, heads, _DIM))
    parts = 2 if 2 * len(table) * heads <= describe(device).processors else 1
    q, k, v = describe_rows(call.q, whole=False), describe_rows(call.k, whole=False), describe_rows(call.v, whole=parts == 1)
    gates = gates_of(call)
    g, gates = (describe_rows(call.g, whole=True), gates._replace(g=None)) if is_per_channel(call) else (v, gates)
    # What only the plan reads is left out, so that it compiles no further variant.
    states = states._replace(slots=None, has_state=None, snapshot_chunk=None, compute_padding=tl.constexpr(False))
    arguments = (q, k, v, g, gates, view(out), states, carries, readouts, call.scale, heads, group)
    mild = not is_per_channel(call) or (call.lower_bound is not None and call.lower_bound >= _MILDEST_BOUND)
    options = {"NORMALIZE": call.normalize_qk, "MILD": mild, "num_warps": 4}

    run(fused_kernel, (len(table) * heads * parts,), device, table, *arguments, **options)
    pool, chains = states.pool if call.update_state else None, later_pieces * heads * _DIM // _CHAIN_ROWS
    run(chain_kernel, (chains,), device, table, carries, pool, heads, K=_DIM, ROWS=_CHAIN_ROWS, num_warps=8)
    if rerun:
        run(fused_kernel, (later_pieces * heads * parts,), device, reruns, *arguments, **options)
    else:
        run(
            correct_kernel,
            (later_pieces * heads * ceil_div(span, _CORRECTED_TOKENS),),
            device,
            table,
            carries,
            readouts,
            view(out),
            heads,
            later_pieces,
            span,
            K=_DIM,
            TOKENS=_CORRECTED_TOKENS,
            TILE=128,
            num_warps=8,
        )
    if out is not call.out:
        call.out.copy_(out)
