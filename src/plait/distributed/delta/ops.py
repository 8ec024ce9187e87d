"""The public function of the delta rule across ranks."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup

from plait.core.checks import Dims
from plait.core.op import refuse_overlaps
from plait.delta import checks, fields
from plait.delta.options import BetaGate, Gate
from plait.distributed import transport
from plait.distributed.agreement import agreement
from plait.distributed.calls import PrefillCall
from plait.distributed.delta import stages
from plait.distributed.delta.plan import Plan, Problem, Splits
from plait.distributed.opaque import Opaque
from plait.distributed.pools import Pool, check_pool
from plait.distributed.requests import bind_requests, requests_of
from plait.distributed.sharding import Sharding, cached, check_shard, group_of, infer_sharding, op_fields

_FUNCTION = "distributed.delta_prefill"


def _exchange(x: Tensor, splits: Splits, group: ProcessGroup) -> Tensor:
    received = x.new_empty(sum(splits.received), *x.shape[1:])
    transport.all_to_all(received, x, group, function=_FUNCTION, out_splits=splits.received, in_splits=splits.sent)
    return received


def delta_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    *,
    group: ProcessGroup | None = None,
    sharding: Sharding | None = None,
    slots: Tensor | None = None,
    has_state: Tensor | None = None,
    gate: Gate | None = None,
    beta_gate: BetaGate | None = None,
    normalize_qk: bool = True,
    scale: float | None = None,
    pad_slot: int = -1,
    compute_padding: bool = False,
    update_state: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """`plait.delta_prefill` on sequences whose tokens are spread over a group. Returns this rank's `out`, like v.

    Every rank must call it, with its own tokens of q, k, v, g and beta. They are dense, [batch, tokens, ...], or with a
    `sharding` also packed, [tokens, ...]. Without one the shards are contiguous and in the order of the ranks, which
    first exchange their sizes. `group` defaults to the sharding's, or else to the default group. `out` may be v.

    `slots` and `has_state` have an entry for each sequence of the whole batch. `state` is this rank's own pool. A
    sequence starts from the pool of the rank that has its first token, and unless `update_state` is false, its final
    state goes into the pools of all ranks. The other options are those of `plait.delta_prefill`.

    The result is exact. Only affine maps of states travel, in two rounds however many ranks there are.
    """
    if is_dynamo_compiling():
        out = v.new_empty(v.shape) if out is None else out
        tensors = q, k, v, g, beta, out, state, slots, has_state
        A_log, dt_bias, lower_bound = Gate(None) if gate is None else gate
        gating = gate is not None, A_log, dt_bias, lower_bound, beta_gate
        flags = bool(normalize_qk), bool(compute_padding), bool(update_state)
        _OP(PrefillCall(*tensors, *gating, scale, pad_slot, *flags, *op_fields(group, sharding)))
        return out
    group = group_of(_FUNCTION, group, sharding)
    with agreement(_FUNCTION, group, q) as facts:
        dims = Dims(_FUNCTION)
        packed = dims.rank("q", q) == 3
        per_channel = checks.check_tokens(dims, "tokens" if packed else "batch tokens", q, k, v, g, beta, out, "")
        check_shard(_FUNCTION, "q", q, packed, group, sharding)
        rows = 1 if packed else dims["batch"]
        lengths = bind_requests(dims, "q", rows, sharding)
        if state is not None:
            checks.check_states(dims, "state", state, "slots")
        pad_slot = checks.check_slots(dims, state, slots, has_state, pad_slot)
        gates, scale = fields.gate_fields(dims, gate, beta_gate, per_channel), checks.check_scale(dims, scale)
        pool = None if state is None else Pool(state, slots, has_state, pad_slot)
        returns_finals = state is not None and bool(update_state)
        given = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "out": out, "state": state}
        refuse_overlaps(_FUNCTION, given, ["out", "state"] if returns_finals else ["out"], [("out", "v")])
        facts |= {"sharding": sharding, "the batch size": None if packed else rows, "the dtype": q.dtype}
        facts |= {
            f"the shape of a token of {name}": x.shape[2 - packed :] for name, x in zip("qvg", (q, v, g), strict=True)
        }
        facts |= {"whether there is a gate": gate is not None, "gate.lower_bound": gates["lower_bound"]}
        facts |= {"beta_gate": beta_gate, "normalize_qk": bool(normalize_qk), "scale": scale}
        facts |= check_pool(_FUNCTION, pool, lengths, returns_finals)
        facts |= {"update_state": returns_finals, "compute_padding": bool(compute_padding)}

    sharding = infer_sharding(_FUNCTION, q, group) if sharding is None else sharding
    requests = requests_of(sharding, rows, q.device)
    problem = Problem(dims["value_heads"], dims["value_dim"], dims["key_dim"], pool is not None, returns_finals)
    plan = cached(sharding, (problem, requests), lambda: Plan(requests, problem))
    result = v.new_empty(v.shape) if out is None else out
    x = stages.Tokens(*(requests.arrange(x[None] if packed else x) for x in (q, k, v, g, beta, result)))
    options: dict[str, Any] = {"gate": gate, "beta_gate": beta_gate, "normalize_qk": normalize_qk, "scale": scale}

    passes = stages.run_passes(plan, x, pool, bool(compute_padding), options)
    if plan.travels:
        replies = stages.fold(plan, _exchange(passes.message, plan.maps, group))
        stages.finish(plan, passes, _exchange(replies, plan.replies, group), x.out, pool)
    if x.out.data_ptr() != result.data_ptr():
        result.copy_(x.out.view(result.shape))
    return result


def _run(raw_gate: bool, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None, **rest: Any) -> None:
    delta_prefill(gate=Gate(A_log, dt_bias, lower_bound) if raw_gate else None, **rest)


_OP = Opaque(_FUNCTION, PrefillCall, _run, ("out", "state"))
