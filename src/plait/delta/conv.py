"""The public function of the convolution that comes before the delta rule."""

from typing import Literal

import torch
from torch import Tensor

from plait.core.checks import Dims
from plait.core.op import Op
from plait.core.shortcut import shortcut
from plait.delta import checks, values
from plait.delta.calls import ConvCall
from plait.delta.eager import conv

_CONV = Op(
    "causal_conv",
    ConvCall,
    writes=("out", "state"),
    check_values=values.check_conv,
    eager=conv.launch,
    portable="plait.delta.portable.conv",
)


def check_options(
    dims: Dims,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    slots: Tensor | None,
    has_state: Tensor | None,
    activation: str | None,
    pad_slot: int,
) -> int:
    """The arguments of a convolution besides x and its requests, which are bound already. Returns `pad_slot`."""
    weight_fix = (
        "pass weight.squeeze(1) for the weight of a Conv1d"
        if dims.rank("weight", weight) == 3
        else "channels come last in x, so pass x.transpose(-1, -2) if its tokens do"
    )
    dims.check("weight", weight, "channels width", fix=weight_fix)
    checks.check_not_empty(dims, "weight", "width")
    dims.optional("bias", bias, "channels")
    if state is not None:
        checks.check_conv_state(dims, "state", state)
        checks.check_history(dims, "state")
    pad_slot = checks.check_slots(dims, state, slots, has_state, pad_slot)
    checks.check_choice(dims, "activation", activation, ("silu", None))
    return pad_slot


@shortcut
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
    has_state: Tensor | None = None,
    activation: Literal["silu"] | None = "silu",
    pad_slot: int = -1,
) -> Tensor:
    """Depthwise causal convolution, for prefill and decode alike. Updates `state` and returns a tensor like x.

    x is [batch, tokens, channels]; or [tokens, channels], packed by `cu_seqlens`; or, without them,
    [requests, channels] for one token each. weight is [channels, width] and bias [channels]. `state`
    [slots, channels, history] holds each slot's latest inputs, oldest first, with history >= width - 1. Slots,
    `has_state`, padding and empty requests are as in `delta_prefill`.
    """
    dims = Dims("causal_conv")
    flat = dims.rank("x", x) == 2
    missing_axis = 1 if cu_seqlens is None else 0
    axes = "batch tokens" if not flat else "requests" if cu_seqlens is None else "tokens"
    dims.check("x", x, f"{axes} channels")
    checks.check_requests(dims, "x", 1 if axes == "tokens" else x.shape[0], cu_seqlens)
    pad_slot = check_options(dims, weight, bias, state, slots, has_state, activation, pad_slot)

    result = torch.empty_like(x)
    x, out = (x.unsqueeze(missing_axis), result.unsqueeze(missing_axis)) if flat else (x, result)
    _CONV(ConvCall(x, weight, bias, out, state, slots, has_state, cu_seqlens, activation == "silu", pad_slot))
    return result
