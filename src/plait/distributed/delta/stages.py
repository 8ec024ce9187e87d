"""A rank's own work: before the maps travel, between the two exchanges, and after the replies.

What a piece outputs, and the state after it, are affine in the state S before it:

    O = O0 + R S^T        S' = S M + B

One pass gives O0 and B. It starts from zero, or from the pool in a sequence's first piece, whose results are then
final. A second pass, from the identity and with zero values, gives the other pieces their R and M.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.core.op import Op
from plait.core.shortcut import shortcut
from plait.delta.ops import delta_prefill
from plait.distributed.delta import eager
from plait.distributed.delta.calls import CorrectCall, FoldCall, StoreCall
from plait.distributed.delta.plan import Plan
from plait.distributed.joining import joining_backend
from plait.distributed.pools import Pool, look_up

_KERNELS = "plait.distributed.delta.portable"
_FOLD = Op("delta_fold", FoldCall, writes=("replies",), eager=eager.fold, portable=f"{_KERNELS}.fold")
_CORRECT = Op("delta_correct", CorrectCall, writes=("out",), eager=eager.correct, portable=f"{_KERNELS}.correct")
_STORE = Op("delta_store", StoreCall, writes=("pool",), eager=eager.store, portable=f"{_KERNELS}.store")


class Tokens(NamedTuple):
    """As `Requests.arrange` gives them."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    out: Tensor


class Passes(NamedTuple):
    message: Tensor  # [heads * rows, key_dim]
    readouts: Tensor | None
    slots: Tensor  # of the first pass


def _first_pass(
    plan: Plan, x: Tokens, pool: Pool | None, compute_padding: bool, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """(the state after each kept piece, the slots that it ran on)"""
    if pool is None:
        states = x.v.new_empty(plan.kept, *plan.problem[:3], dtype=torch.float32)
        slots, resumes = plan.slots, torch.zeros_like(plan.starts)
    else:
        found = look_up(pool, plan.requests, compute_padding)
        states, slots, resumes = found.states.float().contiguous(), found.slots, found.resumes & plan.starts
    if plan.requests.own:
        batch = {"cu_seqlens": plan.requests.cu_seqlens, "slots": slots, "has_state": resumes, **options}
        delta_prefill(*x[:5], states, compute_padding=pool is None, out=x.out, **batch)
    return states, plan.requests.numbers if pool is None else slots


def _second_pass(plan: Plan, x: Tokens, options: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    """(M, R) of the pieces that continue a sequence"""
    heads, _, key_dim = plan.problem[:3]
    transitions = x.v.new_zeros(plan.continuing, heads, key_dim, key_dim, dtype=torch.float32)
    if not plan.continuing:
        return transitions, None
    transitions.diagonal(0, 2, 3).fill_(1)
    q, k, g, beta, cu_seqlens = x.q, x.k, x.g, x.beta, plan.requests.cu_seqlens
    if cu_seqlens is not None:
        q, k, g, beta = (tensor[:, : plan.second_tokens] for tensor in (q, k, g, beta))
        cu_seqlens = cu_seqlens[: plan.second_requests + 1]
    readouts = q.new_zeros(*q.shape[:2], heads, key_dim)  # the zero values, until R replaces them
    batch = {"cu_seqlens": cu_seqlens, "slots": plan.second_slots, **options}
    return transitions, delta_prefill(q, k, readouts, g, beta, transitions, out=readouts, **batch)


def run_passes(plan: Plan, x: Tokens, pool: Pool | None, compute_padding: bool, options: dict[str, Any]) -> Passes:
    """Writes `x.out`, which is final where a piece starts its sequence. `options` go to `plait.delta_prefill`."""
    states, slots = _first_pass(plan, x, pool, compute_padding, options)
    transitions, readouts = _second_pass(plan, x, options)
    maps = states[plan.sent_states], transitions[plan.sent_transitions]
    message = torch.cat([part.transpose(0, 1).flatten(1, 2) for part in maps], 1)
    return Passes(message.flatten(0, 1), readouts, slots)


@shortcut
def _fold(call: FoldCall) -> None:
    _FOLD(call)


@shortcut
def _correct(call: CorrectCall) -> None:
    _CORRECT(call)


@shortcut
def _store(call: StoreCall) -> None:
    _STORE(call)


def fold(plan: Plan, maps: Tensor) -> Tensor:
    """The replies to all ranks, from this rank's heads of their messages."""
    replies = maps.new_empty(sum(plan.replies.sent), plan.problem.value_dim, plan.problem.key_dim)
    if plan.folded_heads:
        with joining_backend():
            _fold(FoldCall(maps, replies, plan.steps, plan.chains, plan.finals, plan.folded_heads))
    return replies


def finish(plan: Plan, passes: Passes, replies: Tensor, out: Tensor, pool: Pool | None) -> None:
    """Completes `out` and the pool, given what all ranks replied to this one."""
    states, finals = replies.unflatten(0, (plan.problem.heads, plan.entries)).transpose(0, 1), len(plan.finished)
    with joining_backend():
        if passes.readouts is not None:
            _correct(CorrectCall(out, passes.readouts, states[finals:], plan.spans, passes.slots))
        if pool is not None and finals:
            _store(StoreCall(states[:finals], pool.state, plan.finished, pool.slots, pool.pad_slot))
