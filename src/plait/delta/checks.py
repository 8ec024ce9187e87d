"""The checks of the delta-rule ops that need only metadata. Some return their argument as the backends take it."""

import math
from numbers import Integral, Real

from torch import Tensor

from plait.core.checks import FLAGS, INDICES, Dims
from plait.delta.options import BetaGate, Gate, Snapshot

_SIGMOID_SCALES = {None: None, "sigmoid": 1.0, "double_sigmoid": 2.0}


def check_number(dims: Dims, name: str, value: float) -> float:
    if not isinstance(value, (float, Real)):
        dims.fail(f"{name} must be a number, got {type(value).__name__}", f"pass float({name})")
    if not -math.inf < value < math.inf:
        dims.fail(f"{name} is {value}, but must be finite")
    return float(value)


def check_choice(dims: Dims, name: str, value: str | None, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        wanted = " or ".join([repr(choice) for choice in choices])
        dims.fail(f"{name} is {value!r}, but must be {wanted}", "swish is called 'silu'" if value == "swish" else "")


def check_not_empty(dims: Dims, name: str, axes: str) -> None:
    for axis in axes.split():
        if dims[axis] == 0:
            dims.fail(f"{name} has {axis} = 0, but needs at least 1")


def check_type(dims: Dims, name: str, value: object, kind: type, fields: str) -> None:
    if not isinstance(value, kind):
        dims.fail(
            f"{name} must be a plait.{kind.__name__}, got {type(value).__name__}",
            f"pass {name}=plait.{kind.__name__}({fields})",
        )


def check_tokens(
    dims: Dims, axes: str, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, out: Tensor | None, q_fix: str
) -> bool:
    """Checks the tensors that begin with `axes`, and says whether g has an entry for each key channel (KDA)."""
    dims.check("q", q, f"{axes} key_heads key_dim", fix=q_fix)
    dims.check("k", k, f"{axes} key_heads key_dim", (q.dtype,))
    dims.check("v", v, f"{axes} value_heads value_dim", (q.dtype,))
    check_not_empty(dims, "q", "key_heads key_dim")
    check_not_empty(dims, "v", "value_heads value_dim")
    if dims["value_heads"] % dims["key_heads"]:
        dims.fail(
            f"v has {dims['value_heads']} heads, which is not a multiple of the {dims['key_heads']} heads of q and k",
            "check that heads come just before the last axis",
        )
    per_channel = dims.rank("g", g) >= v.dim()
    g_fix = (
        "heads come after tokens in q, k, v and g, and g ends in [value_heads] for GDN and in [value_heads, key_dim] "
        "for KDA, so transpose a heads-first tensor, or unflatten a flat projection"
    )
    dims.check("g", g, f"{axes} value_heads key_dim" if per_channel else f"{axes} value_heads", fix=g_fix)
    dims.check("beta", beta, f"{axes} value_heads")
    dims.optional("out", out, f"{axes} value_heads value_dim", (v.dtype,))
    return per_channel


def check_requests(dims: Dims, name: str, batch: int, cu_seqlens: Tensor | None) -> None:
    """Binds `requests`, given the batch size of the activation `name`."""
    if cu_seqlens is None:
        dims.bind("requests", batch, name)
        return
    dims.boundaries("cu_seqlens", cu_seqlens)
    if batch != 1:
        dims.fail(
            f"{name} has a batch of {batch}, but with cu_seqlens it must be packed, with a batch of 1 or none",
            f"pass {name}.flatten(0, 1) and likewise for the other inputs, or drop cu_seqlens",
        )


def check_states(dims: Dims, name: str, states: Tensor, first_axis: str) -> None:
    swapped = dims.rank(name, states) == 4 and states.shape[2:] == (dims["key_dim"], dims["value_dim"])
    fix = f"pass {name}.transpose(-1, -2)" if swapped and dims["key_dim"] != dims["value_dim"] else ""
    dims.check(name, states, f"{first_axis} value_heads value_dim key_dim", fix=fix)


def check_slots(dims: Dims, state: Tensor | None, slots: Tensor | None, has_state: Tensor | None, pad_slot: int) -> int:
    """Checks how requests find their slots. Returns `pad_slot`, which marks only entries of `slots`."""
    for name, tensor in (("slots", slots), ("has_state", has_state)):
        if state is None and tensor is not None:
            dims.fail(f"{name} is given, but state is not", f"pass the pool as state, or drop {name}")
    fix = "it has an entry for each request, and a cu_seqlens has one more, since it starts with 0"
    dims.optional("slots", slots, "requests", INDICES, fix)
    dims.optional("has_state", has_state, "requests", FLAGS, fix)
    if not isinstance(pad_slot, (int, Integral)):
        dims.fail(f"pad_slot must be an integer, got {type(pad_slot).__name__}", "pass -1 if padding is negative")
    if state is not None and slots is None and dims["slots"] < dims["requests"]:
        dims.fail(
            f"state has {dims['slots']} slots, but without slots each of the {dims['requests']} requests needs its own",
            "pass a larger pool, or slots",
        )
    return -1 if slots is None else int(pad_slot)


def check_gate(dims: Dims, gate: Gate | None, per_channel: bool) -> Gate:
    """Returns the gate with dt_bias shaped like one token of g, or one of Nones if there is no gate."""
    if gate is None:
        return Gate(None)
    check_type(dims, "gate", gate, Gate, "A_log, dt_bias, lower_bound")
    A_log, dt_bias, lower_bound = gate
    dims.optional("gate.A_log", A_log, "value_heads", fix="pass A_log.flatten() if it has axes of size 1")
    if dt_bias is not None:
        fix = "it has an entry for each entry of one token's g"
        if per_channel and dims.rank("gate.dt_bias", dt_bias) == 1:
            dims.bind("value_heads*key_dim", dims["value_heads"] * dims["key_dim"], "g")
            dims.check("gate.dt_bias", dt_bias, "value_heads*key_dim", fix=fix)
            dt_bias = dt_bias.view(dims["value_heads"], dims["key_dim"])
        else:
            dims.check("gate.dt_bias", dt_bias, "value_heads key_dim" if per_channel else "value_heads", fix=fix)
    if lower_bound is not None:
        lower_bound = check_number(dims, "gate.lower_bound", lower_bound)
        if lower_bound >= 0:
            dims.fail(
                f"gate.lower_bound is {lower_bound}, but must be negative",
                "it bounds the log of the decay (Kimi K3 uses -5), and None gives the softplus gate",
            )
    return Gate(A_log, dt_bias, lower_bound)


def check_beta_gate(dims: Dims, beta_gate: BetaGate | None) -> float | None:
    """Returns the factor on beta's sigmoid, or None if beta is final."""
    check_choice(dims, "beta_gate", beta_gate, tuple(_SIGMOID_SCALES))
    return _SIGMOID_SCALES[beta_gate]


def check_scale(dims: Dims, scale: float | None) -> float:
    return dims["key_dim"] ** -0.5 if scale is None else check_number(dims, "scale", scale)


def check_snapshot(dims: Dims, snapshot: Snapshot) -> None:
    check_type(dims, "snapshot", snapshot, Snapshot, "states, chunk")
    check_states(dims, "snapshot.states", snapshot.states, "requests")
    dims.check("snapshot.chunk", snapshot.chunk, "requests", INDICES)


def check_norm_options(dims: Dims, prefix: str, eps: float, activation: str) -> tuple[float, bool]:
    """(eps, whether the activation is SiLU)"""
    check_choice(dims, f"{prefix}activation", activation, ("silu", "sigmoid"))
    eps = check_number(dims, f"{prefix}eps", eps)
    if eps < 0:
        dims.fail(f"{prefix}eps is {eps}, but must not be negative", "pass the model's own, such as 1e-6")
    return eps, activation == "silu"


def check_conv_state(dims: Dims, name: str, state: Tensor) -> None:
    dims.check(
        name, state, "slots channels history", fix=f"pass {name}.transpose(-1, -2) if it is [slots, history, channels]"
    )


def check_history(dims: Dims, name: str) -> None:
    if dims["history"] < dims["width"] - 1:
        dims.fail(
            f"{name} holds {dims['history']} inputs, but a width of {dims['width']} needs {dims['width'] - 1}",
            "make its last axis at least width - 1 long",
        )
