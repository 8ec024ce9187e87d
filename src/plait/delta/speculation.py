"""The public functions of speculative decoding: run drafts without changing a pool, then commit the accepted ones."""

import torch
from torch import Tensor

from plait.core.checks import INDICES, Dims
from plait.core.op import Op
from plait.core.shortcut import shortcut
from plait.delta import checks, fields, samples, values
from plait.delta.calls import MAX_DRAFTS, CommitCall, VerifyCall
from plait.delta.eager import commit, verify
from plait.delta.options import BetaGate, Conv, Drafts, Gate, Norm, ReplayRing

_VERIFY = Op(
    "delta_verify",
    VerifyCall,
    writes=("out", "drafts_d", "drafts_k", "drafts_g", "drafts_paths", "drafts_x", "snapshots", "conv_snapshots"),
    check_values=values.check_verify,
    eager=verify.launch,
    portable="plait.delta.portable.verify",
    hopper="plait.delta.hopper.verify",
    samples=samples.verifies_like,
)
_COMMIT = Op(
    "delta_commit",
    CommitCall,
    writes=("state", "ring_d", "ring_k", "ring_g", "conv_state"),
    check_values=values.check_commit,
    eager=commit.launch,
    portable="plait.delta.portable.commit",
    hopper="plait.delta.hopper.commit",
    samples=samples.commits_like,
)


def _bind_drafts(dims: Dims, packed: bool, parents: Tensor | None, snapshots: Tensor | None) -> None:
    """Binds `drafts`, the most that one request can have."""
    if not packed:
        dims.bind("drafts", dims["tokens"], "q")
    elif parents is None and snapshots is None:
        dims.bind("drafts", MAX_DRAFTS, "a packed batch without parents or snapshots")
    dims.optional("parents", parents, "requests drafts", INDICES, "expand a tree that all requests share")
    dims.optional("snapshots", snapshots, "requests drafts value_heads value_dim key_dim")
    if dims["drafts"] > MAX_DRAFTS:
        dims.fail(
            f"each request has room for {dims['drafts']} drafts, above {MAX_DRAFTS}",
            "verify fewer, or run a longer chain through delta_prefill with update_state=False",
        )


def _room_for_drafts(dims: Dims, given: Drafts | None, v: Tensor, per_channel: bool, conv: bool) -> Drafts:
    requests, count = dims["requests"], dims["drafts"]
    if given is None:
        heads, channels = dims["value_heads"], (dims["key_dim"],) if per_channel else ()
        return Drafts(
            v.new_empty(requests, heads, count, dims["value_dim"], dtype=torch.float32),
            v.new_empty(requests, dims["key_heads"], count, dims["key_dim"], dtype=torch.float32),
            v.new_empty(requests, heads, count, *channels, dtype=torch.float32),
            v.new_empty(requests, count, dtype=torch.int32),
            v.new_empty(requests, count, dims["channels"]) if conv else None,
        )
    fields.check_drafts(dims, given, "rows", per_channel)
    if dims["rows"] < requests:
        dims.fail(f"drafts has room for {dims['rows']} requests, but there are {requests}", "keep the largest batch's")
    if conv and given.x is None:
        dims.fail("conv is given, but drafts has no room for its inputs", "reuse the drafts of a call that had conv")
    d, k, g, paths, x = given
    if conv:
        dims.optional("drafts.x", x, "rows drafts channels", (v.dtype,))
    return Drafts(
        d[:requests], k[:requests], g[:requests], paths[:requests], x[:requests] if conv and x is not None else None
    )


@shortcut
def delta_verify(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    parents: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
    gate: Gate | None = None,
    beta_gate: BetaGate | None = None,
    normalize_qk: bool = True,
    scale: float | None = None,
    pad_slot: int = -1,
    ring: ReplayRing | None = None,
    conv: Conv | None = None,
    norm: Norm | None = None,
    snapshots: Tensor | None = None,
    conv_snapshots: Tensor | None = None,
    drafts: Drafts | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Drafts]:
    """Runs up to 16 drafts for each request, and only reads the pools and the ring. Returns `(out, drafts)`.

    Tokens are dense or packed as in `delta_prefill`, and the options are as in `delta_decode`. Draft t continues from
    draft `parents[n, t]`, which is below t, or from the pool if that is -1. Draft 0 always starts from the pool, and
    without `parents` [requests, drafts] the drafts are a chain. A packed request may have fewer drafts than `parents`
    has room for. Requests may share a slot.

    `delta_commit` needs only the returned `drafts`, whose memory is that of the argument `drafts` if an earlier call's
    result, for at least as many requests, is passed. `snapshots` [requests, drafts, value_heads, value_dim, key_dim]
    receives the state after each draft, and `conv_snapshots` [requests, drafts, channels, history] the convolution's.
    """
    dims = Dims("delta_verify")
    unbatched = cu_seqlens is not None and dims.rank("q", q) == 3
    axes = "tokens" if unbatched else "batch tokens"
    q_fix = "pass cu_seqlens with packed drafts, or unflatten them to [requests, drafts]" if cu_seqlens is None else ""
    per_channel = checks.check_tokens(dims, axes, q, k, v, g, beta, out, q_fix)
    checks.check_requests(dims, "q", 1 if unbatched else dims["batch"], cu_seqlens)
    checks.check_states(dims, "state", state, "slots")
    pad_slot = checks.check_slots(dims, state, slots, None, pad_slot)
    _bind_drafts(dims, cu_seqlens is not None, parents, snapshots)
    options = {
        **fields.gate_fields(dims, gate, beta_gate, per_channel),
        **fields.ring_fields(dims, ring, per_channel),
        **fields.conv_fields(dims, conv),
        **fields.norm_fields(dims, norm, axes),
    }
    del options["ring_flush"]  # it is for the commit
    if conv_snapshots is not None and (conv is None or snapshots is None):
        dims.fail("conv_snapshots is given without both conv and snapshots", "pass them too, or drop conv_snapshots")
    dims.optional("conv_snapshots", conv_snapshots, "requests drafts channels history")

    drafts = _room_for_drafts(dims, drafts, v, per_channel, conv is not None)
    result = v.new_empty(v.shape) if out is None else out
    q, k, v, g, beta, out = [x.unsqueeze(0) if unbatched else x for x in (q, k, v, g, beta, result)]
    if unbatched and norm is not None:
        options["norm_z"] = norm.z.unsqueeze(0)
    _VERIFY(
        VerifyCall(
            q=q,
            k=k,
            v=v,
            g=g,
            beta=beta,
            out=out,
            state=state,
            slots=slots,
            cu_seqlens=cu_seqlens,
            parents=parents,
            snapshots=snapshots,
            conv_snapshots=conv_snapshots,
            **fields.drafts_fields(drafts),
            **options,
            scale=checks.check_scale(dims, scale),
            normalize_qk=bool(normalize_qk),
            pad_slot=pad_slot,
        )
    )
    return result, drafts


@shortcut
def delta_commit(
    state: Tensor,
    drafts: Drafts,
    last: Tensor,
    *,
    slots: Tensor | None = None,
    pad_slot: int = -1,
    ring: ReplayRing | None = None,
    conv_state: Tensor | None = None,
) -> None:
    """Moves each request on by draft `last[n]` and its ancestors, or by nothing if that is -1.

    `state`, `slots`, `ring` and `conv_state` are those that `delta_verify` read, and must not have changed since. With
    a ring the accepted drafts are appended to it, or if they do not fit the state is flushed. `replay_advance` then
    moves the cursors.
    """
    dims = Dims("delta_commit")
    per_channel = fields.check_drafts(dims, drafts, "requests", None)
    checks.check_states(dims, "state", state, "slots")
    dims.check("last", last, "requests", INDICES, "it is the last accepted draft of each request, or -1")
    pad_slot = checks.check_slots(dims, state, slots, None, pad_slot)
    if drafts.x is None and conv_state is not None:
        dims.fail("conv_state is given, but the drafts were verified without conv", "pass conv to delta_verify")
    if drafts.x is not None:
        if conv_state is None:
            dims.fail("the drafts were verified with conv, but conv_state is not given", "pass conv_state=conv.state")
        fields.bind_channels(dims)
        dims.check("drafts.x", drafts.x, "requests drafts channels")
        checks.check_conv_state(dims, "conv_state", conv_state)
    _COMMIT(
        CommitCall(
            state=state,
            slots=slots,
            last=last,
            **fields.drafts_fields(drafts),
            **fields.ring_fields(dims, ring, per_channel),
            conv_state=conv_state,
            snapshots=None,
            conv_snapshots=None,
            pad_slot=pad_slot,
        )
    )
