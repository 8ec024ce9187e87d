"""Runs a whole batch's case on a group, so that the checks of one device apply to it."""

import functools

import plait
from plait import distributed
from plait.distributed import Sharding
from tests.delta import cases

PER_TOKEN = ("q", "k", "v", "g", "beta", "x")


def sharding_of(case, group, layout):
    """`layout` is a name, or each rank's number of tokens."""
    options = {"layout": layout} if isinstance(layout, str) else {"sizes": layout}
    if "cu_seqlens" in case:
        return Sharding.from_cu_seqlens(case["cu_seqlens"], group=group, **options)
    return Sharding([case["x" if "x" in case else "q"].shape[1]], group=group, **options)


def local_case(case, sharding):
    dim = 0 if "cu_seqlens" in case else 1
    local = {name: sharding.shard(x, dim) if name in PER_TOKEN else x for name, x in case.items()}
    local.pop("cu_seqlens", None)
    return local


def across(sharding, told=True, prepare=dict, **case):
    """Like the function of one device. Unless `told`, the call gets only the group. `prepare` may change its case."""
    function = distributed.causal_conv if "x" in case else distributed.delta_prefill
    where = {"sharding": sharding} if told else {"group": sharding.group}
    return sharding.unshard(function(**prepare(local_case(case, sharding)), **where), 0 if "cu_seqlens" in case else 1)


def check(group, case, layout, oracle=None, **options):
    """The output, and this rank's pool, must be those of the reference."""
    op = plait.causal_conv if "x" in case else plait.delta_prefill
    return cases.check(op, case, functools.partial(across, sharding_of(case, group, layout), **options), oracle)


def dirtied(case):
    """NaN in every slot that no sequence starts from."""
    pairs = zip(case["slots"].tolist(), case["has_state"].tolist(), strict=True)
    live = {slot for slot, has_state in pairs if has_state and slot != case.get("pad_slot")}
    case["state"][[slot for slot in range(len(case["state"])) if slot not in live]] = cases.NAN
    return case


def without(case, *names):
    return {name: value for name, value in case.items() if name not in names}
