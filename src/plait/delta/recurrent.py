"""The delta rule one token at a time, with a state for each token. Only the drop-ins call it."""

from typing import NamedTuple

from torch import Tensor

from plait.core.checks import INDICES, Dims
from plait.core.op import Op
from plait.delta import checks, dropin_values
from plait.delta.dropin_calls import RecurrentCall
from plait.delta.eager import recurrent
from plait.delta.options import Gate

_RECURRENT = Op(
    "delta_recurrent",
    RecurrentCall,
    writes=("out", "state", "snapshots", "ring_v", "ring_k", "ring_g", "ring_beta"),
    check_values=dropin_values.check_recurrent,
    eager=recurrent.launch,
    portable="plait.delta.portable.recurrent",
)


class Softplus(NamedTuple):
    """log(1 + exp(beta x)) / beta, or x where beta x is above the threshold."""

    beta: float
    threshold: float


class Snapshots(NamedTuple):
    """The state after token t of request n goes to `states[rows[n], t]`, unless that row is negative.

    With `parents` [requests, drafts], token t > 0 of a request that has a row continues from the state stored for token
    `parents[n, t]`. Without `rows`, request n has row n.
    """

    states: Tensor
    rows: Tensor | None
    parents: Tensor | None


class InputRing(NamedTuple):
    """Receives, by slot and head, each request's first L tokens: v and k as they came, and g and beta final."""

    v: Tensor
    k: Tensor
    g: Tensor
    beta: Tensor


def delta_recurrent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    *,
    cu_seqlens: Tensor | None,
    slots: Tensor | None,
    gate: Gate,
    softplus: Softplus,
    normalize_qk: bool,
    scale: float | None,
    update_state: bool,
    snapshots: Snapshots | None,
    ring: InputRing | None,
) -> Tensor:
    """`delta_prefill` on [batch, tokens, ...] with a raw g and beta, where padding runs from zero.

    It suits a few tokens for each request, however they are packed.
    """
    dims = Dims("delta_recurrent")
    per_channel = checks.check_tokens(dims, "batch tokens", q, k, v, g, beta, None, "")
    checks.check_requests(dims, "q", dims["batch"], cu_seqlens)
    if state is not None:
        checks.check_states(dims, "state", state, "slots")
    checks.check_slots(dims, state, slots, None, -1)
    A_log, dt_bias, lower_bound = checks.check_gate(dims, gate, per_channel)
    if A_log is None or dt_bias is None:
        dims.fail("the gate needs both A_log and dt_bias", "pass zeros for one that the model lacks")
    softplus_beta, softplus_threshold = _check_softplus(dims, softplus)
    if snapshots is not None:
        _check_snapshots(dims, snapshots, cu_seqlens is None)
    if ring is not None:
        _check_ring(dims, ring, state, per_channel)

    out = v.new_empty(v.shape)
    _RECURRENT(
        RecurrentCall(
            q=q,
            k=k,
            v=v,
            g=g,
            beta=beta,
            out=out,
            state=state,
            slots=slots,
            cu_seqlens=cu_seqlens,
            snapshots=None if snapshots is None else snapshots.states,
            snapshot_rows=None if snapshots is None else snapshots.rows,
            parents=None if snapshots is None else snapshots.parents,
            ring_v=None if ring is None else ring.v,
            ring_k=None if ring is None else ring.k,
            ring_g=None if ring is None else ring.g,
            ring_beta=None if ring is None else ring.beta,
            A_log=A_log,
            dt_bias=dt_bias,
            lower_bound=lower_bound,
            softplus_beta=softplus_beta if lower_bound is None else None,
            softplus_threshold=softplus_threshold,
            scale=checks.check_scale(dims, scale),
            normalize_qk=bool(normalize_qk),
            update_state=bool(update_state),
        )
    )
    return out


def _check_softplus(dims: Dims, softplus: Softplus) -> tuple[float | None, float]:
    beta = checks.check_number(dims, "softplus_beta", softplus.beta)
    threshold = checks.check_number(dims, "softplus_threshold", softplus.threshold)
    if beta <= 0:
        dims.fail(f"softplus_beta is {beta}, but must be positive", "the models use 1")
    # From 20 on, softplus(x) is x in fp32.
    return None if beta == 1 and threshold >= 20 else beta, threshold


def _check_snapshots(dims: Dims, snapshots: Snapshots, dense: bool) -> None:
    checks.check_states(dims, "snapshots", snapshots.states, "rows steps")
    dims.optional("snapshot_rows", snapshots.rows, "requests", INDICES)
    dims.optional("parents", snapshots.parents, "requests drafts", INDICES)
    if snapshots.rows is None and dims["rows"] < dims["requests"]:
        problem = f"snapshots has {dims['rows']} rows, but there are {dims['requests']} requests"
        dims.fail(problem, "pass a larger buffer, or snapshot_rows")
    if dense and dims["steps"] < dims["tokens"]:
        problem = f"each request has {dims['tokens']} tokens, but snapshots has {dims['steps']} steps"
        dims.fail(problem, "allocate a step for each draft")


def _check_ring(dims: Dims, ring: InputRing, state: Tensor | None, per_channel: bool) -> None:
    if state is None:
        dims.fail("ring is given, but state is not", "pass the pool whose slots the ring shares")
    dims.check("ring.v", ring.v, "slots value_heads L value_dim")
    dims.check("ring.k", ring.k, "slots key_heads L key_dim")
    dims.check("ring.g", ring.g, "slots value_heads L" + (" key_dim" if per_channel else ""))
    dims.check("ring.beta", ring.beta, "slots value_heads L")
