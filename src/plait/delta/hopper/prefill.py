"""Prefill of the delta rule on Hopper: decides how long requests are split, and launches the kernels."""

import torch
import triton.language as tl

from plait.core.backend import is_batch_invariant
from plait.core.portable.descriptors import describable, empty_describable
from plait.core.portable.launch import ceil_div, describe, run
from plait.core.portable.ragged import count_requests, count_tiles
from plait.core.portable.views import pool_view, view
from plait.delta.calls import SNAPSHOT_TOKENS, PrefillCall
from plait.delta.hopper.chain import chain_kernel
from plait.delta.hopper.fused import fused_kernel
from plait.delta.hopper.loads import describe_rows
from plait.delta.hopper.plan import FIELDS, FILL_TOKENS, plan_kernel
from plait.delta.hopper.stages import D
from plait.delta.portable.gates import gates_of, is_per_channel
from plait.delta.portable.states import states_of

_DIM = D.value
_SHORTEST_SPAN = 512  # tokens. Their values take as much memory as one carry
_MILDEST_BOUND = -5.0  # a gate that stays above it keeps a whole chunk's decay within the range of bf16
_CHAIN_ROWS = 16


def why_not(call: PrefillCall) -> str | None:
    if (call.k.shape[3], call.v.shape[3]) != (_DIM, _DIM):
        return f"the kernel takes keys and values of size {_DIM}, not {call.k.shape[3]} and {call.v.shape[3]}"
    if call.q.dtype not in (torch.bfloat16, torch.float16):
        return f"the kernel takes bfloat16 and float16, not {call.q.dtype}"
    return None


def _choose_span(call: PrefillCall) -> int | None:
    """The length of the pieces that would give every processor one, or None if no request can be long enough.

    Splitting takes about two more passes over the tokens, so it only pays from three pieces on.
    """
    batch, tokens, heads, _ = call.v.shape
    pieces = describe(call.q.device).processors // heads
    if is_batch_invariant() or pieces == 0:
        return None
    span = max(_SHORTEST_SPAN, ceil_div(batch * tokens, pieces * SNAPSHOT_TOKENS) * SNAPSHOT_TOKENS)
    return span if tokens > 2 * span else None


def launch(call: PrefillCall) -> None:
    batch, tokens, heads, _ = call.v.shape
    device, requests, span = call.q.device, count_requests(call.cu_seqlens, call.v), _choose_span(call)
    later_pieces = 0 if span is None else (batch * tokens - 1) // span
    entries = later_pieces + requests
    table = call.q.new_empty(max(entries, 1), FIELDS.value, dtype=torch.int32)
    out = call.out if describable(call.out) else empty_describable(call.out)
    states = states_of(call, pool_view)
    run(
        plan_kernel,
        (entries + count_tiles(call.cu_seqlens, call.v, FILL_TOKENS.value),),
        device,
        table,
        view(out),
        view(call.cu_seqlens),
        states,
        requests,
        tokens,
        heads,
        span or 1,
        later_pieces,
        0 if call.state is None else call.state.shape[0],
        call.pad_slot,
        0 if call.chunk_states is None else call.chunk_states.shape[0],
        V=_DIM,
    )

    q, k, v = describe_rows(call.q, whole=False), describe_rows(call.k, whole=False), describe_rows(call.v, whole=True)
    gates = gates_of(call)
    g, gates = (describe_rows(call.g, whole=True), gates._replace(g=None)) if is_per_channel(call) else (v, gates)
    inputs = (table, q, k, v, g, gates, view(out))
    carries = pool_view(call.q.new_empty(2 * later_pieces, heads, _DIM, _DIM, dtype=torch.float32))
    sizes = (call.scale, heads, heads // call.k.shape[2], span or 1)
    mild = not is_per_channel(call) or (call.lower_bound is not None and call.lower_bound >= _MILDEST_BOUND)
    options = {"NORMALIZE": call.normalize_qk, "MILD": mild, "num_warps": 4}
    states = states._replace(slots=None, has_state=None, snapshot_chunk=None, compute_padding=tl.constexpr(False))
    unwritten = states._replace(every_chunk=None, snapshots=None, update=tl.constexpr(False))
    run(fused_kernel, (later_pieces * 2 * heads,), device, *inputs, unwritten, carries, *sizes, OUTPUT=False, **options)
    run(
        chain_kernel,
        (later_pieces * heads * _DIM // _CHAIN_ROWS,),
        device,
        table,
        carries,
        heads,
        K=_DIM,
        ROWS=_CHAIN_ROWS,
        num_warps=8,
    )
    run(fused_kernel, (entries * heads,), device, *inputs, states, carries, *sizes, OUTPUT=True, **options)
    if out is not call.out:
        call.out.copy_(out)
