import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import plait
from plait.distributed import Sharding, transport
from tests.distributed.ranks import GROUPS
from tests.support import DEVICE, randn

NAMED = {"function": "test"}


def collectives(group):
    rank, size = group.rank(), group.size()
    whole = randn(size, size * 3, 10)[..., ::2]

    for out in (randn(size, size * 3, 5), randn(size, size * 3, 10)[..., ::2]):
        transport.all_gather(out, whole[rank], group, **NAMED)
        assert torch.equal(out, whole)

    for out in (randn(3, 5), randn(5, 3).T):
        transport.reduce_scatter(out, whole[rank], group, **NAMED)
        assert torch.equal(out, whole.double().sum(0).chunk(size)[rank].bfloat16())

    out = randn(size, 3, 5)
    transport.all_to_all(out, whole[rank], group, **NAMED)
    assert torch.equal(out, whole[:, 3 * rank : 3 * rank + 3])

    counts, out = list(range(size)), randn(size * rank, 5)  # rank r gets r rows from each
    transport.all_to_all(out, whole[rank, : sum(counts)], group, out_splits=[rank] * size, in_splits=counts, **NAMED)
    assert torch.equal(out, whole[:, sum(counts[:rank]) : sum(counts[: rank + 1])].flatten(0, 1))

    assert transport.gather_text("é" * rank, whole, group, **NAMED) == ["é" * other for other in range(size)]


def neighbours(group):
    rank, size = group.rank(), group.size()
    after, before = (rank + 1) % size, (rank - 1) % size
    first, second = randn(size, 4, 6), randn(size, 7).to(torch.float8_e4m3fn)
    landings = randn(6, 4).T, second.new_empty(0), second.new_empty(7)
    sends = [(after, x) for x in (first[rank], second[rank, :0], second[rank])]
    transfer = transport.exchange(sends, [(before, x) for x in landings], first.device, group, **NAMED)
    transfer.wait()
    transfer.wait()
    assert torch.equal(landings[0], first[before])
    assert torch.equal(landings[2].float(), second[before].float())


@pytest.mark.parametrize("size", GROUPS)
@pytest.mark.parametrize("function", [collectives, neighbours])
def test_tensors_of_any_dtype_and_strides_arrive(ranks, size, function):
    ranks.run(size, function)


def test_an_uninitialised_process_is_told_how_to_start():
    with pytest.raises(plait.InputError, match=r"^Sharding: torch.distributed is not initialised: .*torchrun"):
        Sharding([4])


def wrong_groups(group):
    with pytest.raises(plait.InputError, match=f"global rank {dist.get_rank()}, is not in group"):
        Sharding([4], group=dist.GroupMember.NON_GROUP_MEMBER)
    with pytest.raises(plait.InputError, match="group must be a ProcessGroup or None, got list"):
        Sharding([4], group=[0, 1])


def test_a_group_must_hold_this_process(ranks):
    ranks.run(2, wrong_groups)


def test_metadata_goes_by_the_tensors_gpu_and_not_the_current_one(monkeypatch):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    second, third = torch.device("cuda", 1), torch.device("cuda", 2)
    bound, unbound = (mock.Mock(bound_device_id=device) for device in (third, None))
    assert transport._metadata_device(mock.Mock(torch.Tensor, device=second), unbound) == second
    for mistake in (None, torch.zeros(1, device="cpu")):
        assert transport._metadata_device(mistake, bound) == third
        assert transport._metadata_device(mistake, unbound) == torch.device("cuda")


_FIRST_USE = """
import sys, torch, plait
assert "plait.distributed" not in sys.modules and not hasattr(plait, "undistributed")
del torch.distributed.Work  # as in a PyTorch that was built without torch.distributed
sys.modules["torch.distributed.constants"] = None
plait.distributed.ring_attention
"""


def test_the_module_loads_on_first_use():
    subprocess.run([sys.executable, "-c", _FIRST_USE], check=True)


def host_tensors(group):
    sharding = Sharding([4], group=group)
    with pytest.raises(plait.InputError, match="the tensors are on cpu, but the group has only cuda:nccl"):
        sharding.unshard(torch.zeros(4))
    assert sharding.unshard(torch.ones(4, device=DEVICE)).sum() == 4


@pytest.mark.gpu
def test_nccl_refuses_host_tensors(ranks):
    ranks.run("nccl", host_tensors)
