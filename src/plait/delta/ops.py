"""The public functions of the delta rule's recurrence."""

from torch import Tensor

from plait.core.checks import Dims
from plait.core.op import Op
from plait.core.shortcut import shortcut
from plait.delta import checks, fields, samples, values
from plait.delta.calls import DecodeCall, PrefillCall, chunk_count
from plait.delta.eager import decode, prefill
from plait.delta.options import BetaGate, Conv, Gate, Norm, ReplayRing, Snapshot

_PREFILL = Op(
    "delta_prefill",
    PrefillCall,
    writes=("out", "state", "chunk_states", "snapshot_states"),
    in_place=(("out", "v"),),
    check_values=values.check_prefill,
    eager=prefill.launch,
    portable="plait.delta.portable.prefill",
    hopper="plait.delta.hopper.prefill",
    samples=samples.prefills_like,
)
_DECODE = Op(
    "delta_decode",
    DecodeCall,
    writes=("out", "state", "ring_d", "ring_k", "ring_g", "conv_state"),
    in_place=(("out", "v"),),
    check_values=values.check_decode,
    eager=decode.launch,
    portable="plait.delta.portable.decode",
    hopper="plait.delta.hopper.decode",
    samples=samples.decodes_like,
)


@shortcut
def delta_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
    has_state: Tensor | None = None,
    gate: Gate | None = None,
    beta_gate: BetaGate | None = None,
    normalize_qk: bool = True,
    scale: float | None = None,
    pad_slot: int = -1,
    compute_padding: bool = False,
    update_state: bool = True,
    chunk_states: Tensor | None = None,
    snapshot: Snapshot | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The gated delta rule over whole sequences, straight on a state pool. Returns `out`, shaped like v.

    q and k are [batch, tokens, key_heads, key_dim] and v is [batch, tokens, value_heads, value_dim], all in bf16, fp16
    or fp32. With `cu_seqlens` they are packed, and the batch axis is 1 or absent. g is the natural log of the decay:
    [..., value_heads] for GDN, [..., value_heads, key_dim] for KDA. With a `gate` it is the raw projection instead.
    beta [..., value_heads] is final, or raw with a `beta_gate`. `scale` defaults to key_dim ** -0.5. `out` may be v.

    `state` is the pool, [slots, value_heads, value_dim, key_dim] in any float dtype. Request n starts from
    `state[slots[n]]`, or from zero where `has_state[n]` is false, and its final state goes back there unless
    `update_state` is false. Without `slots` it uses slot n; without a pool it starts from zero. An empty request leaves
    its slot alone. An entry of `slots` that is negative, or equal to `pad_slot`, is padding: it touches no slot and
    outputs zeros, or runs from zero with `compute_padding`. Rows of no request output zeros.

    `chunk_states` [rows, value_heads, value_dim, key_dim] receives the state entering each 64-token chunk, request
    after request; (tokens + 63 * requests) // 64 rows are always enough. `snapshot` picks one such state for each
    request. Padding that outputs zeros writes neither, but keeps its rows of `chunk_states`.
    """
    dims = Dims("delta_prefill")
    unbatched = cu_seqlens is not None and dims.rank("q", q) == 3
    axes = "tokens" if unbatched else "batch tokens"
    q_fix = "pass cu_seqlens with packed tokens, or call delta_decode for one token each" if cu_seqlens is None else ""
    per_channel = checks.check_tokens(dims, axes, q, k, v, g, beta, out, q_fix)
    checks.check_requests(dims, "q", 1 if unbatched else dims["batch"], cu_seqlens)
    if state is not None:
        checks.check_states(dims, "state", state, "slots")
    pad_slot = checks.check_slots(dims, state, slots, has_state, pad_slot)
    gates = fields.gate_fields(dims, gate, beta_gate, per_channel)
    if chunk_states is not None:
        checks.check_states(dims, "chunk_states", chunk_states, "rows")
        if cu_seqlens is None:
            values.check_chunk_rows(chunk_states, dims["batch"] * chunk_count(dims["tokens"]))
    if snapshot is not None:
        checks.check_snapshot(dims, snapshot)

    result = v.new_empty(v.shape) if out is None else out
    q, k, v, g, beta, out = [x.unsqueeze(0) if unbatched else x for x in (q, k, v, g, beta, result)]
    _PREFILL(
        PrefillCall(
            q=q,
            k=k,
            v=v,
            g=g,
            beta=beta,
            out=out,
            state=state,
            slots=slots,
            has_state=has_state,
            cu_seqlens=cu_seqlens,
            chunk_states=chunk_states,
            snapshot_states=None if snapshot is None else snapshot.states,
            snapshot_chunk=None if snapshot is None else snapshot.chunk,
            **gates,
            scale=checks.check_scale(dims, scale),
            normalize_qk=bool(normalize_qk),
            pad_slot=pad_slot,
            compute_padding=bool(compute_padding),
            update_state=bool(update_state),
        )
    )
    return result


@shortcut
def delta_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    slots: Tensor | None = None,
    gate: Gate | None = None,
    beta_gate: BetaGate | None = None,
    normalize_qk: bool = True,
    scale: float | None = None,
    pad_slot: int = -1,
    ring: ReplayRing | None = None,
    conv: Conv | None = None,
    norm: Norm | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """One token of the gated delta rule for each request. Updates `state`, or `ring`, and returns `out`.

    q and k are [requests, key_heads, key_dim], v and `out` [requests, value_heads, value_dim], beta
    [requests, value_heads]. g, the natural log of the decay unless there is a `gate`, is [requests, value_heads] for
    GDN and [requests, value_heads, key_dim] for KDA. The rest is as in `delta_prefill`; padding outputs zeros.

    With `conv` and `norm` the one launch is the layer's whole step, in fp32 between its stages, and it updates
    `conv.state` too.
    """
    dims = Dims("delta_decode")
    q_fix = "drop a token axis of size 1, or call delta_prefill for more tokens"
    per_channel = checks.check_tokens(dims, "requests", q, k, v, g, beta, out, q_fix)
    checks.check_states(dims, "state", state, "slots")
    pad_slot = checks.check_slots(dims, state, slots, None, pad_slot)

    out = v.new_empty(v.shape) if out is None else out
    _DECODE(
        DecodeCall(
            q=q,
            k=k,
            v=v,
            g=g,
            beta=beta,
            out=out,
            state=state,
            slots=slots,
            **fields.gate_fields(dims, gate, beta_gate, per_channel),
            **fields.ring_fields(dims, ring, per_channel),
            **fields.conv_fields(dims, conv),
            **fields.norm_fields(dims, norm, "requests"),
            scale=checks.check_scale(dims, scale),
            normalize_qk=bool(normalize_qk),
            pad_slot=pad_slot,
        )
    )
    return out
