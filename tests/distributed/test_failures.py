"""Bad arguments, ranks that disagree, and ranks that die or stall."""

import os
import re
import signal
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import plait
from plait import distributed
from plait.distributed import Sharding, ring_attention, transport
from plait.distributed.ring import accumulator
from plait.softmax.options import SignedWindow
from tests.distributed.ranks import NCCL
from tests.distributed.ring_cases import DIM, DTYPE, HEADS, KV_HEADS, activations, check
from tests.refusals import assert_refused
from tests.support import DEVICE, randn


def refusals(group):
    packed, good = activations(5), activations(2, 5)
    good |= {"group": group, "out": torch.zeros_like(good["q"])}
    two = Sharding([4, 6], group=group)
    scale = torch.ones(2, KV_HEADS, device=DEVICE)
    for change, message in [
        ({"q": None}, "q must be a tensor, got NoneType"),
        ({"q": good["q"][None]}, "but must be [batch, tokens, heads, dim]"),
        ({"k": good["k"][:, :4]}, "with tokens = 5 as in q: pass the keys and values of this rank's own tokens"),
        ({"v": good["v"].half()}, "v has dtype float16"),
        ({"k": good["k"].to(torch.float8_e5m2)}, "the only FP8 format is float8_e4m3fn"),
        ({"q": good["q"][:, :, :3]}, "q has 3 heads, which is not a multiple"),
        ({"q": good["q"].clone().requires_grad_()}, "q needs a gradient"),
        ({"out": good["out"][..., :8]}, "give it q's layout and v's head size"),
        ({"out": good["q"]}, "out is written, but overlaps q"),
        ({"qv": good["v"]}, "qv has shape"),
        ({"sinks": randn(HEADS + 1)}, "pass one logit for each query head"),
        ({"k_scale": scale}, "k_scale has shape [2, 2], but must be [], [1] or [kv_heads]"),
        ({"v_scale": scale[0]}, "v_scale is given, but k has dtype"),
        ({"window": (-1, 0)}, "each side must be an int, 0 or more"),
        ({"window": SignedWindow(3, -1)}, "each side must be an int, 0 or more"),
        ({"chunk": 0}, "chunk is 0"),
        ({"softcap": -1.0}, "softcap is -1.0"),
        (packed | {"out": None}, "which is packed, but there is no sharding"),
        ({"sharding": "zigzag"}, "sharding must be a Sharding, got str"),
        ({"sharding": Sharding([20])}, "sharding was built for another group"),
        ({"sharding": two}, "which is dense, but sharding has 2 sequences"),
        ({"sharding": Sharding([12], group=group)}, f"q has 5 tokens, but sharding gives rank {group.rank()} 6"),
    ]:
        with mock.patch.object(transport, "_outgoing", side_effect=AssertionError("something travelled")):
            assert_refused(ring_attention, good | change, message)


def test_bad_arguments_are_refused_before_anything_travels(ranks):
    ranks.run(2, refusals)


def disagreements(group):
    good, odd = activations(2, 4) | {"group": group, "sharding": Sharding([12], group=group)}, group.rank() == 1
    same = "must be the same on every rank, but is"
    for change, message in [
        (activations(3, 4), f"batch {same} 2 on ranks 0, 2, and 3 on rank 1"),
        ({"q": good["q"][:, :, :2]}, f"heads {same} 4 on ranks 0, 2, and 2 on rank 1"),
        (activations(2, 4, value_dim=8), f"value_dim {same} {DIM} on ranks 0, 2, and 8 on rank 1"),
        (activations(2, 4, dtype=torch.float16), f"the dtype of q {same} {str(DTYPE)[6:]} on ranks 0, 2, and float16"),
        ({"causal": True}, f"causal {same} False on ranks 0, 2, and True on rank 1"),
        ({"window": (3, None)}, f"window {same} (None, None) on ranks 0, 2, and (3, None) on rank 1"),
        ({"scale": 0.5}, f"scale {same} {DIM**-0.5} on ranks 0, 2, and 0.5 on rank 1"),
        ({"sinks": torch.ones(4, device=DEVICE)}, f"sinks {same} None on ranks 0, 2, and [1.0, 1.0, 1.0, 1.0]"),
        ({"sharding": None}, "sizes=(4, 4, 4)) on ranks 0, 2, and None on rank 1"),
        ({"sharding": Sharding([12], group=group, layout="zigzag")}, "layout='zigzag', sizes=(4, 4, 4)) on rank 1"),
        ({"v": good["v"][:, :3]}, "on rank 1, v has shape [2, 3, "),
    ]:
        call = good | (change if odd else {})
        out = call["q"].new_zeros(*call["q"].shape[:-1], call["v"].shape[-1])
        assert_refused(ring_attention, call | {"out": out}, message)

    long = Sharding([1] * 200 + ([3, 4] if odd else [4, 3]), group=group)  # they differ past what a message shows
    with pytest.raises(plait.InputError, match=rf"^Sharding.unshard: sharding {same} .* on ranks 0, 2, and .* rank 1"):
        long.unshard(randn(69))
    with pytest.raises(plait.InputError, match=re.escape(f"the shape of a token {same} [2] on ranks 0, 2, and [3]")):
        good["sharding"].unshard(randn(4, 2 + odd))
    with pytest.raises(plait.InputError, match=f"function {same} ring_attention on ranks 0, 2, and Sharding.unshard"):
        good["sharding"].unshard(randn(4)) if odd else ring_attention(**good)
    torch.manual_seed(0)
    check(good["sharding"], activations(2, 12))


def test_a_mistake_on_one_rank_is_an_error_on_all_and_the_group_lives_on(ranks):
    ranks.run(3, disagreements, check=True)


def common_mistake(group):
    everyone = "rank 0" if group.size() == 1 else "ranks 0, 1"
    assert_refused(ring_attention, activations(1, 4) | {"group": group, "chunk": 0}, f"on {everyone}, chunk is 0")
    check(Sharding([12], group=group), activations(2, 12), group=group)


@pytest.mark.parametrize("size", [2, NCCL])
def test_a_mistake_on_all_ranks_is_told_once(ranks, size):
    ranks.run(size, common_mistake, check=True)


def impatient(group):
    """A new group of all ranks, with a short timeout that starts only once they have all joined."""
    short = dist.new_group(timeout=timedelta(seconds=60))
    dist.barrier(group)
    short.set_timeout(timedelta(seconds=0.5))
    return short


def assert_fails(function, call):
    with pytest.raises(
        dist.DistBackendError, match=rf"^{function}: rank \d of 4 failed while .* another rank has died"
    ):
        call()


def other_calls(group):
    """By the name that their errors start with."""
    sharding, x, rows = Sharding([16], group=group), randn(1, 4, 1, 16), randn(4, 16)
    gates, mix = randn(1, 4, 1).sigmoid(), (randn(4, 1, 16), randn(16))
    calls = {
        "distributed.delta_prefill": partial(distributed.delta_prefill, x, x, x, -gates, gates, sharding=sharding),
        "distributed.causal_conv": partial(distributed.causal_conv, rows, randn(16, 4), sharding=sharding),
    }
    for function, first in (("attn_residual_all_gather", rows), ("attn_residual_reduce_scatter", randn(16, 16))):
        calls[function] = partial(getattr(distributed, function), first, *mix, nvb=1, group=group)
    return calls


def stalls(group):
    own = activations(1, 4)
    for function, call in [
        ("ring_attention", lambda short: ring_attention(**own, sharding=Sharding([16], group=short))),
        ("ring_attention", lambda short: ring_attention(**own, group=short)),
        *((name, lambda short, name=name: other_calls(short)[name]()) for name in other_calls(group)),
    ]:
        short = impatient(group)
        if group.rank() != 2:
            with plait.use_backend("torch"):  # nothing compiles
                assert_fails(function, partial(call, short))
        dist.barrier(group)  # rank 2 waits here, alive, until the others have given up
        dist.destroy_process_group(short)


def test_a_stalled_rank_is_an_error_on_the_others(ranks):
    ranks.run(4, stalls)


def dies(group):
    short, own, attention = impatient(group), activations(1, 4), accumulator.attention
    if group.rank() == 2:  # with its first keys on their way
        attention = mock.Mock(side_effect=lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
    sharding = Sharding([16], group=short)
    with mock.patch.object(accumulator, "attention", attention):
        assert_fails("ring_attention", lambda: [ring_attention(**own, sharding=sharding) for _ in range(2)])
    assert_fails("Sharding.unshard", lambda: sharding.unshard(randn(4)))
    with plait.use_backend("torch"):
        for function, call in other_calls(short).items():
            assert_fails(function, call)
    return "failed cleanly"


def test_a_dead_rank_is_an_error_on_the_others(ranks):
    assert ranks.run(4, dies, may_die=2) == ["failed cleanly", "failed cleanly", None, "failed cleanly"]
