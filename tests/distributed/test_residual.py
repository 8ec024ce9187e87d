"""The residual collectives on real ranks, native and as SGLang's, against one device."""

import contextlib
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import plait
from plait import reference
from plait.compat import sglang
from plait.compat.sglang import _residual as drop_ins
from plait.distributed import attn_residual_all_gather, attn_residual_reduce_scatter, peers
from tests.compile.inductor import assert_no_kernels, generating
from tests.distributed.ranks import GROUPS
from tests.layouts import relaid, same_bits
from tests.residual.cases import HIDDEN, fused
from tests.support import DEVICE, assert_close

TOKENS, NVB = 2, 3


def whole_and_own(group, tokens=TOKENS, hidden=HIDDEN):
    """The same batch on every rank, a copy of this rank's part of it, and that part's rows."""
    whole = fused(group.size() * tokens, NVB, hidden)
    rows = slice(group.rank() * tokens, (group.rank() + 1) * tokens)
    return whole, {name: (x[rows] if x.dim() > 1 else x).clone() for name, x in whole.items()}, rows


def partials_of(group, whole):
    """Every rank's. They are multiples of 1/16 whose sum is exact, so that its order does not matter."""
    return torch.randint(-60, 60, (group.size(), *whole["prefix"].shape)).to(whole["prefix"]) / 16


def assert_same_writes(own, whole, rows):
    for name in ("bank", "prefix_out"):
        assert same_bits(own[name], whole[name][rows]), name


def check_reduce_scatter(group, allocate=torch.clone, has_addend=True, sizes=(), **options):
    whole, own, rows = whole_and_own(group, *sizes)
    partials = partials_of(group, whole)
    if not has_addend:
        whole["addend"] = own["addend"] = None
    expected = reference.attn_residual(**whole | {"prefix": partials.sum(0)}, nvb=NVB, write_prefix=True)
    partial = allocate(partials[group.rank()])
    del own["prefix"]
    out, prefix_out = attn_residual_reduce_scatter(partial, **own, nvb=NVB, write_prefix=True, group=group, **options)
    assert prefix_out is own["prefix_out"]
    assert same_bits(partial, partials[group.rank()])
    partial.fill_(torch.nan)  # no rank may still be reading it
    assert_close(out, expected[rows])
    assert_same_writes(own, whole, rows)


def check_all_gather(group, allocate=lambda x: None, sizes=(), **options):
    whole, own, rows = whole_and_own(group, *sizes)
    given = allocate(torch.full_like(whole["prefix"], torch.nan))
    out = attn_residual_all_gather(**own, nvb=NVB, write_prefix=True, out=given, group=group, **options)
    assert given is None or out is given
    assert_close(out, reference.attn_residual(**whole, nvb=NVB, write_prefix=True))
    assert_same_writes(own, whole, rows)
    return out.cpu()


def by_the_group(group):
    def strided(x):
        return relaid(x, "every other")

    for has_addend in (False, True):
        check_reduce_scatter(group, has_addend=has_addend)
    check_reduce_scatter(group, strided)
    check_reduce_scatter(group, sizes=(0,))
    check_all_gather(group, sizes=(0,))
    check_all_gather(group, strided)
    return check_all_gather(group)


@pytest.mark.parametrize("size", GROUPS)
def test_results_equal_one_devices(ranks, size):
    first, *others = ranks.run(size, by_the_group, check=size == 3)
    assert all(same_bits(first, other) for other in others)


def with_peer_buffers(group, allocate, sizes=()):
    for has_addend in (False, True):
        check_reduce_scatter(group, allocate, has_addend, sizes, peer_buffers=True)
    with mock.patch.dict(os.environ, PLAIT_PEER_BUFFERS="1"):
        check_all_gather(group, allocate, sizes)


def compiled_with_peer_buffers(group, allocate, sizes=()):
    functions = attn_residual_all_gather, attn_residual_reduce_scatter
    compiled = {function.__name__: torch.compile(function, fullgraph=True) for function in functions}
    with generating() as sources, mock.patch.dict(globals(), compiled):
        with_peer_buffers(group, allocate, sizes)
    assert_no_kernels(sources)


def in_shared_files(group, folder, check=with_peer_buffers):
    """Files that all ranks map stand for symmetric memory, so that the route's order is tested without a GPU."""
    allocations = []

    def mapped(x, rank):
        name = f"{folder}/{len(allocations)}-{rank}"
        return torch.from_file(name, shared=True, size=x.numel(), dtype=x.dtype).view(x.shape)

    def allocate(x):
        allocations.append([mapped(x, rank) for rank in range(group.size())])
        return allocations[-1][group.rank()].copy_(x)

    def find_peers(function, name, x, group):
        return peers.Peers(allocations[-1], lambda: dist.barrier(group))

    with mock.patch.multiple(peers, find_peers=find_peers, check_shareable=mock.DEFAULT):
        check(group, allocate)
    return len(allocations)


@pytest.mark.skipif(DEVICE != "cpu", reason="symmetric memory itself is tested")
@pytest.mark.parametrize(("size", "backend"), [(2, "triton"), (3, None), (4, None)])
def test_peer_buffers_in_shared_files(ranks, size, backend, tmp_path):
    assert ranks.run(size, in_shared_files, str(tmp_path), backend=backend) == [3] * size


@pytest.mark.skipif(DEVICE != "cpu", reason="symmetric memory itself is tested")
def test_a_compiled_graph_passes_on_the_shared_buffers(ranks, tmp_path):
    assert ranks.run(2, in_shared_files, str(tmp_path), compiled_with_peer_buffers) == [3] * 2


def in_symmetric_memory(group):
    from torch.distributed import _symmetric_memory as symmetric

    def allocate(x):
        """Not at the start of its allocation, as a server's buffers are not."""
        return symmetric.empty(x.numel() + 64, dtype=x.dtype, device=x.device)[64:].view(x.shape).copy_(x)

    with mock.patch.dict(os.environ, TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1"):
        with_peer_buffers(group, allocate)
        with_peer_buffers(group, allocate, (300, 7168))
        compiled_with_peer_buffers(group, allocate, (300, 7168))
        with pytest.raises(plait.InputError, match="partial is not in symmetric memory"):
            check_reduce_scatter(group, peer_buffers=True)


@pytest.mark.gpu
@pytest.mark.parametrize("size", GROUPS)
def test_peer_buffers_in_symmetric_memory(ranks, size):
    ranks.stop()  # PyTorch hangs if only some of a group's processes have used symmetric memory before
    ranks.run(size, in_symmetric_memory)


def with_mistakes(group):
    _, own, _ = whole_and_own(group)
    _, more, _ = whole_and_own(group, TOKENS + 1)
    last, before = group.rank() == group.size() - 1, {name: x.clone() for name, x in own.items()}
    mistakes = {
        "must be the same on every rank": more,
        "nvb must be the same on every rank": {"nvb": 1},
        "on rank 2, nvb is 9": {"nvb": 9},
        "on rank 2, prefix_out is written, but overlaps bank": {"prefix_out": own["bank"][:, 0]},
    }
    for message, change in mistakes.items():
        arguments = own | {"nvb": NVB, "write_prefix": True, "group": group} | (change if last else {})
        with pytest.raises(plait.InputError, match=f"^attn_residual_all_gather: .*{message}"):
            attn_residual_all_gather(**arguments)
        with pytest.raises(plait.InputError, match=f"^attn_residual_reduce_scatter: .*{message}"):
            attn_residual_reduce_scatter(arguments.pop("prefix").repeat(group.size(), 1), **arguments)
    assert all(same_bits(own[name], before[name]) for name in own)
    check_all_gather(group)


def test_a_mistake_on_one_rank_is_an_error_on_all(ranks):
    ranks.run(3, with_mistakes, check=True)


def with_bad_arguments(group):
    whole, own, _ = whole_and_own(group)
    options = {"nvb": NVB, "group": group}
    with pytest.raises(plait.InputError, match="peer_buffers needs an out"):
        attn_residual_all_gather(**own, **options, peer_buffers=True)
    with pytest.raises(plait.InputError, match="peer_buffers needs a contiguous GPU tensor"):
        attn_residual_all_gather(**own, **options, peer_buffers=True, out=relaid(whole["prefix"], "every other"))
    with pytest.raises(plait.InputError, match="out has 2 tokens, but must have 4: the 2 of bank for each of 2 ranks"):
        attn_residual_all_gather(**own, **options, out=torch.empty_like(own["prefix"]))
    with pytest.raises(plait.InputError, match="partial has 2 tokens, but must have 4"):
        attn_residual_reduce_scatter(own.pop("prefix"), **own, **options)


def test_bad_arguments(ranks):
    ranks.run(2, with_bad_arguments)


@contextlib.contextmanager
def registered(comm):
    with mock.patch.dict(drop_ins._registered, clear=True):
        sglang.register_comm(comm)
        yield


def as_sglang(group, comm):
    whole, own, rows = whole_and_own(group)
    size, partials = group.size(), partials_of(group, whole)
    weights, eps = (own["score_weight"], own["norm_weight"]), 0.05
    with registered(comm):
        for residual, pointer in ((None, {}), (own["addend"], {"input_mc_ptr": 1 << 40, "max_blocks": 4})):
            given = torch.empty_like(own["prefix"]), own["prefix_out"]
            results = sglang.attn_res_fused_pull_rs(
                size, partials[group.rank()], residual, own["bank"], *weights, *given, NVB, eps, **pointer
            )
            assert [id(x) for x in results] == [id(x) for x in given]
            changes = {"prefix": partials.sum(0), "addend": None if residual is None else whole["addend"]}
            assert_close(results[0], reference.attn_residual(**whole | changes, nvb=NVB, eps=eps)[rows])
            assert_same_writes(own, whole, rows)
        out = torch.empty_like(whole["prefix"])
        arguments = size, own["prefix"], own["bank"], *weights, out, NVB, eps
        assert sglang.attn_res_fused_direct_ag(*arguments, output_mc_ptr=0, write_prefix=True) is out
    changes = {"addend": None, "prefix_out": None}
    assert_close(out, reference.attn_residual(**whole | changes, nvb=NVB, eps=eps, write_prefix=True))
    assert_same_writes(own, whole, rows)


def with_its_group(group):
    as_sglang(group, group)


@pytest.mark.parametrize("size", GROUPS)
def test_drop_ins_on_a_process_group(ranks, size):
    ranks.run(size, with_its_group)


def with_a_communicator(group):
    comm = SimpleNamespace(world_size=group.size(), rank=group.rank())
    if group is dist.group.WORLD:
        return as_sglang(group, comm)
    with pytest.raises(RuntimeError, match="no process group is known to have the 2 ranks"):
        as_sglang(group, comm)
    host = SimpleNamespace(get_attn_tp_group=lambda: SimpleNamespace(device_group=group))
    sys.modules["sglang.srt.distributed.parallel_state"] = host
    try:
        return as_sglang(group, comm)
    finally:
        del sys.modules["sglang.srt.distributed.parallel_state"]


@pytest.mark.parametrize("size", [2, 4])
def test_a_communicator_stands_for_the_hosts_group(ranks, size):
    ranks.run(size, with_a_communicator)


def with_bad_drop_in_arguments(group):
    whole, own, _ = whole_and_own(group)
    arguments = {"world_size": 2, "prefix_sum": own["prefix"], "bank": own["bank"], "cw": own["score_weight"]}
    arguments |= {"ow": own["norm_weight"], "out": whole["prefix"], "nvb": NVB, "eps": 1e-6}
    mistakes = [
        (ValueError, r"nvb must be in \[0, 5\], got 6", {"nvb": 6}),
        (RuntimeError, "out must be contiguous bfloat16", {"out": whole["prefix"].float()}),
        (RuntimeError, "out has 2 tokens, but must have 4", {"out": own["addend"]}),
        (RuntimeError, "max_blocks must be positive", {"max_blocks": 0}),
    ]
    with registered(group):
        for kind, message, change in mistakes:
            with pytest.raises(kind, match=f"^attn_res_fused_direct_ag: on rank 1, {message}"):
                sglang.attn_res_fused_direct_ag(**arguments | (change if group.rank() else {}))
        with pytest.raises(KeyError, match="no communicator is registered for world_size=8"):
            sglang.attn_res_fused_direct_ag(**arguments | {"world_size": 8})


def test_drop_in_errors_reach_every_rank(ranks):
    ranks.run(2, with_bad_drop_in_arguments, check=True)


def test_one_communicator_for_each_size():
    comm = SimpleNamespace(world_size=4)
    with registered(comm):
        sglang.register_comm(comm)
        sglang.register_comm(SimpleNamespace(world_size=8))
        with pytest.raises(AssertionError, match="a different communicator is already registered for world_size=4"):
            sglang.register_comm(SimpleNamespace(world_size=4))
        with pytest.raises(TypeError, match="comm must be a ProcessGroup or have a world_size, got int"):
            sglang.register_comm(4)
