"""The convolution before the delta rule, across ranks."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup

from plait.core.checks import Dims
from plait.core.op import refuse_overlaps
from plait.delta import conv
from plait.distributed import transport
from plait.distributed.agreement import agreement
from plait.distributed.calls import ConvCall
from plait.distributed.halo import HaloPlan
from plait.distributed.opaque import Opaque
from plait.distributed.pools import Pool, check_pool, look_up
from plait.distributed.requests import bind_requests, requests_of
from plait.distributed.sharding import Sharding, cached, check_shard, group_of, infer_sharding, op_fields

_FUNCTION = "distributed.causal_conv"


def outgoing(plan: HaloPlan, x: Tensor) -> Tensor:
    """The inputs that the ranks need from this one's x, which is as `Requests.arrange` gives it."""
    return x[plan.sent_rows, plan.sent_tokens]


def convolve(plan: HaloPlan, x: Tensor, received: Tensor, pool: Pool | None, options: dict[str, Any]) -> Tensor:
    """A rank's work, once it has the inputs that it needs. Each piece runs as a request whose state is its halo."""
    requests = plan.requests
    if pool is None:
        past, slots = x.new_zeros(len(requests.own), plan.halo, x.shape[2]), requests.numbers
    else:
        states, slots, resumes = look_up(pool, requests)
        past = states[:, :, states.shape[2] - plan.halo :].mT.where(resumes[:, None, None], 0)
    dtype = torch.promote_types(x.dtype, past.dtype)
    with torch.autocast(x.device.type, enabled=False):  # whose `cat` refuses the other 16-bit dtype
        halos = torch.cat([received.to(dtype), past.flatten(0, 1).to(dtype)])[plan.windows].mT
    out = conv.causal_conv(x, state=halos, cu_seqlens=requests.cu_seqlens, slots=slots, **options)
    if pool is not None and len(plan.tails):
        # A sequence's last inputs leave in its slot what all of them would.
        conv.causal_conv(received[plan.tails], cu_seqlens=plan.tail_boundaries, **pool._asdict(), **options)
    return out


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    group: ProcessGroup | None = None,
    sharding: Sharding | None = None,
    slots: Tensor | None = None,
    has_state: Tensor | None = None,
    activation: Literal["silu"] | None = "silu",
    pad_slot: int = -1,
) -> Tensor:
    """`plait.causal_conv` on sequences whose tokens are spread over a group. Returns this rank's result, like x.

    Every rank must call it, with its own tokens: x is [batch, tokens, channels], or with a `sharding` also
    [tokens, channels]. `group`, `sharding`, `slots` and `has_state` are as in this module's `delta_prefill`.

    `state` is this rank's own pool. Each sequence's slot must hold the same on all ranks, and ends on all as it would
    on one device. Only the few inputs before each piece and at each sequence's end travel, in one round.
    """
    if is_dynamo_compiling():
        return _OP(
            ConvCall(x, weight, bias, state, slots, has_state, activation, pad_slot, *op_fields(group, sharding))
        )
    group = group_of(_FUNCTION, group, sharding)
    with agreement(_FUNCTION, group, x) as facts:
        dims = Dims(_FUNCTION)
        packed = dims.rank("x", x) == 2
        dims.check("x", x, "tokens channels" if packed else "batch tokens channels")
        check_shard(_FUNCTION, "x", x, packed, group, sharding)
        rows = 1 if packed else dims["batch"]
        lengths = bind_requests(dims, "x", rows, sharding)
        pad_slot = conv.check_options(dims, weight, bias, state, slots, has_state, activation, pad_slot)
        pool, history = (None, 0) if state is None else (Pool(state, slots, has_state, pad_slot), dims["history"])
        refuse_overlaps(_FUNCTION, {"x": x, "weight": weight, "bias": bias, "state": state}, ["state"])
        facts |= {"sharding": sharding, "the batch size": None if packed else rows, "the dtype": x.dtype}
        facts |= {"the shape of weight": weight.shape, "whether there is a bias": bias is not None}
        facts |= {"activation": activation} | check_pool(_FUNCTION, pool, lengths, written=True)
        facts["the history of state"] = history

    sharding = infer_sharding(_FUNCTION, x, group) if sharding is None else sharding
    requests, halo = requests_of(sharding, rows, x.device), dims["width"] - 1
    plan = cached(sharding, ("halo", requests, halo, history), lambda: HaloPlan(requests, halo, history))
    arranged = requests.arrange(x[None] if packed else x)
    received = x.new_empty(sum(plan.received_splits), dims["channels"])
    if plan.travels:
        splits: dict[str, Any] = {"out_splits": plan.received_splits, "in_splits": plan.sent_splits}
        transport.all_to_all(received, outgoing(plan, arranged), group, function=_FUNCTION, **splits)
    options = {"weight": weight, "bias": bias, "activation": activation}
    return convolve(plan, arranged, received, pool, options).reshape(x.shape)


_OP = Opaque(_FUNCTION, ConvCall, causal_conv, ("state",), lambda call: call.x.new_empty(call.x.shape))
