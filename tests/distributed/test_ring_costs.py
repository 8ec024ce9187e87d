"""What the ring sends, holds and overlaps. Nothing is timed."""

import math
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from plait.distributed import Sharding, ring_attention, transport
from plait.distributed.ring import accumulator, plan
from plait.distributed.ring.route import bytes_sent
from plait.distributed.ring.runs import Mask
from tests.distributed.ring_cases import activations, check, own_part
from tests.support import DEVICE


def traffic(group):
    for layout in ("contiguous", "zigzag"):
        for lengths, rows in (([70, 2, 33], [105]), ([61], [3, 61])):
            for options, mask in (({}, Mask()), ({"causal": True}, Mask(right=0)), ({"window": (5, 0)}, Mask(5, 0))):
                sharding, call = Sharding(lengths, group=group, layout=layout), activations(*rows)
                with (
                    mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as started,
                    mock.patch.object(transport, "all_gather", side_effect=AssertionError("more than keys travel")),
                ):
                    ring_attention(**own_part(sharding, call), sharding=sharding, **options)
                sends = [op for batch in started.call_args_list for op in batch.args[0] if op.op is dist.isend]
                expected = bytes_sent(sharding.pieces, mask, (call["k"].nbytes + call["v"].nbytes) // sum(lengths))
                assert sum(op.tensor.nbytes for op in sends) == expected[sharding.rank]
                assert {op.group_peer for op in sends} <= {(sharding.rank + 1) % group.size()}


@pytest.mark.parametrize("size", [3, 4])
def test_a_rank_sends_the_stated_bytes_to_its_neighbour_and_nothing_else(ranks, size):
    ranks.run(size, traffic)


def overlapped(group, batch):
    """Messages take as long as they may: they spoil their buffer at the start, and leave and land only at the wait."""
    events, landings, exchange, attention = [], set(), transport.exchange, accumulator.attention

    def slowest(sends, receives, *arguments, **options):
        events.append("start")
        for _, x in receives:
            x.fill_(math.nan)
        landings.update(x.untyped_storage().data_ptr() for _, x in receives if x.numel())

        def wait():
            events.append("wait")
            exchange(sends, receives, *arguments, **options).wait()

        return SimpleNamespace(wait=wait)

    def attend(*arguments, **options):
        events.append("attend")
        return attention(*arguments, **options)

    with mock.patch.object(transport, "exchange", slowest), mock.patch.object(accumulator, "attention", attend):
        check(Sharding([90], group=group, layout="zigzag"), activations(batch, 90) | {"causal": True})
    assert events == ["start", "attend", "wait"] * group.size()
    assert len(landings) == 4  # two buffers each for keys and values


@pytest.mark.parametrize("batch", [1, 2])
def test_the_next_keys_travel_while_these_are_computed(ranks, batch):
    ranks.run(4, overlapped, batch)


class Peak(TorchDispatchMode):
    """The most bytes that tensors made inside it hold at once, on the tests' device."""

    def __init__(self):
        super().__init__()
        self.held = self.most = 0

    def _change(self, size):
        self.held += size
        self.most = max(self.most, self.held)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = {x.untyped_storage().data_ptr() for x in tree_leaves([args, kwargs]) if torch.is_tensor(x)}
        for x in tree_leaves(result):
            if torch.is_tensor(x) and x.device.type == DEVICE and x.untyped_storage().data_ptr() not in given:
                self._change(x.untyped_storage().nbytes())
                weakref.finalize(x.untyped_storage(), self._change, -x.untyped_storage().nbytes())
        return result


def memory(group):
    sharding = Sharding([1200], group=group, layout="zigzag")
    own = own_part(sharding, activations(1, 1200))
    with Peak() as peak:
        out = ring_attention(**own, sharding=sharding, causal=True)
    stated = out.nbytes + 2 * out.float().nbytes + 2 * (own["k"].nbytes + own["v"].nbytes)
    assert 0.8 * stated <= peak.most <= 1.1 * stated, (stated, peak.most)
    return peak.most


def test_memory_falls_as_ranks_are_added(ranks):
    three, four = (max(ranks.run(size, memory)) for size in (3, 4))  # two ranks need only one buffer
    assert 4 * four <= 1.01 * 3 * three


def layers(group):
    sharding = Sharding([70, 33], group=group, layout="zigzag")
    own = own_part(sharding, activations(103))
    first = ring_attention(**own, sharding=sharding, causal=True)
    with mock.patch.object(plan, "_launch", side_effect=AssertionError("planned again")):
        assert torch.equal(ring_attention(**own, sharding=sharding, causal=True), first)


def test_later_layers_reuse_the_plan_and_give_the_same_bits(ranks):
    ranks.run(2, layers)
