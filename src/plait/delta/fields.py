"""Checks the options that decode, verify and commit share, and flattens each into the fields of a call."""

from typing import Any

import torch

from plait.core.checks import FLAGS, FLOATS, INDICES, Dims
from plait.delta import checks
from plait.delta.calls import MAX_DRAFTS
from plait.delta.options import BetaGate, Conv, Drafts, Gate, Norm, ReplayRing

Fields = dict[str, Any]


def gate_fields(dims: Dims, gate: Gate | None, beta_gate: BetaGate | None, per_channel: bool) -> Fields:
    A_log, dt_bias, lower_bound = checks.check_gate(dims, gate, per_channel)
    return {
        "A_log": A_log,
        "dt_bias": dt_bias,
        "raw_gate": gate is not None,
        "lower_bound": lower_bound,
        "sigmoid_scale": checks.check_beta_gate(dims, beta_gate),
    }


def _check_records(dims: Dims, name: str, records: ReplayRing | Drafts, axes: str, per_channel: bool | None) -> bool:
    """`axes` names those of the rows and of the records. Says whether g is KDA's, which is free if not given."""
    rows, length = axes.split()
    dtypes = FLOATS if isinstance(records, ReplayRing) else (torch.float32,)
    dims.check(f"{name}.d", records.d, f"{rows} value_heads {length} value_dim", dtypes)
    dims.check(f"{name}.k", records.k, f"{rows} key_heads {length} key_dim", dtypes)
    checks.check_not_empty(dims, f"{name}.d", "value_heads value_dim")
    checks.check_not_empty(dims, f"{name}.k", "key_heads key_dim")
    if dims["value_heads"] % dims["key_heads"]:
        dims.fail(
            f"{name}.d has {dims['value_heads']} heads, which is not a multiple of the {dims['key_heads']} of {name}.k"
        )
    if per_channel is None:
        per_channel = dims.rank(f"{name}.g", records.g) > 3
    g_axes = f"{rows} value_heads {length}" + (" key_dim" if per_channel else "")
    dims.check(f"{name}.g", records.g, g_axes, (torch.float32,), "it ends in key_dim exactly when g does")
    return per_channel


def ring_fields(dims: Dims, ring: ReplayRing | None, per_channel: bool | None) -> Fields:
    if ring is not None:
        checks.check_type(dims, "ring", ring, ReplayRing, "d, k, g, cursor")
        _check_records(dims, "ring", ring, "slots L", per_channel)
        checks.check_not_empty(dims, "ring.d", "L")
        fix = "it has an entry for each slot, or for each request if ring.per_request is set"
        dims.check("ring.cursor", ring.cursor, "requests" if ring.per_request else "slots", INDICES, fix)
        dims.optional("ring.flush", ring.flush, "requests", FLAGS, "it has an entry for each request, not each slot")
    return {
        "ring_d": None if ring is None else ring.d,
        "ring_k": None if ring is None else ring.k,
        "ring_g": None if ring is None else ring.g,
        "ring_cursor": None if ring is None else ring.cursor,
        "ring_flush": None if ring is None else ring.flush,
        "ring_per_request": ring is not None and bool(ring.per_request),
    }


def bind_channels(dims: Dims) -> list[int]:
    """Binds the convolution's `channels`, and returns those of q, k and v."""
    keys, values = dims["key_heads"] * dims["key_dim"], dims["value_heads"] * dims["value_dim"]
    dims.bind("channels", 2 * keys + values, "q, k and v together")
    return [keys, keys, values]


def conv_fields(dims: Dims, conv: Conv | None) -> Fields:
    weights: Any = (None, None, None)
    if conv is not None:
        checks.check_type(dims, "conv", conv, Conv, "weight, state")
        sizes, weights = bind_channels(dims), conv.weight
        fix = "pass weight.squeeze(1) for the weight of a Conv1d, and weight.T for [width, channels]"
        if isinstance(weights, (tuple, list)) and len(weights) == 3:
            for place, (name, size) in enumerate(zip("qkv", sizes, strict=True)):
                dims.bind(f"{name}_channels", size, name)
                dims.check(f"conv.weight[{place}]", weights[place], f"{name}_channels width", fix=fix)
        else:
            dims.check("conv.weight", weights, "channels width", fix=fix)
            weights = weights.split_with_sizes(sizes)
        checks.check_not_empty(dims, "conv.weight", "width")
        checks.check_conv_state(dims, "conv.state", conv.state)
        checks.check_history(dims, "conv.state")
        dims.optional("conv.bias", conv.bias, "channels")
        checks.check_choice(dims, "conv.activation", conv.activation, ("silu", None))
    return {
        "conv_state": None if conv is None else conv.state,
        "conv_weight_q": weights[0],
        "conv_weight_k": weights[1],
        "conv_weight_v": weights[2],
        "conv_bias": None if conv is None else conv.bias,
        "conv_silu": conv is not None and conv.activation == "silu",
    }


def norm_fields(dims: Dims, norm: Norm | None, axes: str) -> Fields:
    if norm is None:
        return {"norm_z": None, "norm_weight": None, "norm_eps": 0.0, "norm_silu": False}
    checks.check_type(dims, "norm", norm, Norm, "z, weight")
    dims.check("norm.z", norm.z, f"{axes} value_heads value_dim", fix="pass z.view(v.shape)")
    dims.check("norm.weight", norm.weight, "value_dim", fix="all heads share it")
    eps, silu = checks.check_norm_options(dims, "norm.", norm.eps, norm.activation)
    return {"norm_z": norm.z, "norm_weight": norm.weight, "norm_eps": eps, "norm_silu": silu}


def check_drafts(dims: Dims, drafts: Drafts, rows: str, per_channel: bool | None) -> bool:
    """Checks all but `drafts.x`, and says whether the drafts are KDA's."""
    if not isinstance(drafts, Drafts):
        dims.fail(f"drafts must be a plait.Drafts, got {type(drafts).__name__}", "pass what delta_verify returned")
    per_channel = _check_records(dims, "drafts", drafts, f"{rows} drafts", per_channel)
    dims.check("drafts.paths", drafts.paths, f"{rows} drafts", (torch.int32,))
    if dims["drafts"] > MAX_DRAFTS:
        dims.fail(
            f"drafts holds {dims['drafts']} for each request, above {MAX_DRAFTS}", "pass what delta_verify returned"
        )
    return per_channel


def drafts_fields(drafts: Drafts | None) -> Fields:
    return {f"drafts_{name}": None if drafts is None else drafts[place] for place, name in enumerate(Drafts._fields)}
