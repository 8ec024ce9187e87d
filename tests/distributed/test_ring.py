"""Ring attention's results, on real process groups."""

import math

import pytest
import torch

import plait
from plait.core.op import record_choices
from plait.distributed import Sharding, ring_attention
from tests.composition import waiting_forbidden
from tests.distributed.ranks import GROUPS, NCCL
from tests.distributed.ring_cases import DIM, HEADS, KV_HEADS, activations, check, expected_part, own_part
from tests.support import DEVICE, ON_HOPPER, assert_close, randn

LENGTHS = [0, 150, 1, 2, 0, 61, 3]
LAYOUTS = ["contiguous", "zigzag"]


def uneven(tokens, ranks):
    """The second rank has nothing."""
    return {1: [tokens], 2: [tokens, 0], 3: [tokens - 9, 0, 9], 4: [1, 0, tokens - 71, 70]}[ranks]


def without_a_sharding(group):
    named = {"group": None if group.size() == 4 else group}
    for batch, tokens, sizes in ((1, 130, None), (2, 99, uneven(99, group.size())), (2, 1, None), (1, 0, None)):
        sharding = Sharding([tokens], sizes=sizes, **named)
        for causal in (True, False):
            out = check(sharding, activations(batch, tokens) | {"causal": causal}, **named)
    assert torch.equal(ring_attention(**activations(1, 0), **named), out)
    assert ring_attention(**activations(0, 5), **named).shape == (0, 5, HEADS, DIM)


@pytest.mark.parametrize("size", GROUPS)
def test_dense_shards_need_no_sharding(ranks, size):
    ranks.run(size, without_a_sharding)


def with_each_layout(group, **options):
    for layout in LAYOUTS:
        check(Sharding(LENGTHS, group=group, layout=layout), activations(sum(LENGTHS)) | options)
        check(Sharding([101], group=group, layout=layout), activations(2, 101) | options)
    sizes = uneven(sum(LENGTHS), group.size())
    check(Sharding(LENGTHS, group=group, sizes=sizes), activations(sum(LENGTHS)) | options)
    check(Sharding([], group=group), activations(0) | options)


@pytest.mark.parametrize("size", GROUPS)
@pytest.mark.parametrize("causal", [False, True])
def test_packed_and_dense_batches_in_each_layout(ranks, size, causal):
    ranks.run(size, with_each_layout, causal=causal, check=size == 3)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (4, {"window": (7, 0)}),
        (4, {"window": (70, 5), "causal": True}),
        (3, {"window": (9, 40)}),
        (2, {"window": (None, 3)}),
        (4, {"window": (20, None)}),
        (3, {"chunk": 48, "causal": True}),
        (4, {"chunk": 40, "window": (25, 2)}),
    ],
    ids=str,
)
def test_masks_follow_the_whole_sequence(ranks, size, options):
    ranks.run(size, with_each_layout, **options)


def zigzag(group, lengths=LENGTHS):
    return Sharding(lengths, group=group, layout="zigzag")


def scoring(group):
    sharding, sinks = zigzag(group), randn(HEADS, dtype=torch.float32) + 3
    options = {"scale": 0.3, "softcap": 4.0, "sinks": sinks, "window": (50, 0)}
    check(sharding, activations(sum(LENGTHS)) | options)


def other_head_sizes(group):
    call = activations(sum(LENGTHS), dim=192, value_dim=128, dtype=torch.float16)
    check(zigzag(group), call | {"causal": True})


def latent(group):
    call = activations(sum(LENGTHS), dim=16, value_dim=48)
    check(zigzag(group), call | {"qv": randn(sum(LENGTHS), HEADS, 48, dtype=call["q"].dtype), "causal": True})


def fp8(group):
    call = activations(sum(LENGTHS), dtype=torch.bfloat16)
    call |= {name: call[name].to(torch.float8_e4m3fn) for name in ("k", "v")}
    scales = {"k_scale": torch.tensor(0.5, device=DEVICE), "v_scale": torch.tensor([2.0, 0.25], device=DEVICE)}
    check(zigzag(group), call | scales | {"causal": True})


def views(group):
    """q, k and v are parts of one projection, and `out` has gaps that must stay as they are."""
    for sharding, rows in ((zigzag(group), [sum(LENGTHS)]), (Sharding([90], group=group), [2, 90])):
        call = activations(*rows) | {"causal": True}
        own = own_part(sharding, call)
        projection = torch.cat([own[name] for name in "qkv"], -2)
        before, padded = projection.clone(), torch.full((*own["q"].shape[:-1], 2 * DIM), math.nan, device=DEVICE)
        parts, out = projection.split([HEADS, KV_HEADS, KV_HEADS], -2), padded[..., :DIM]
        assert ring_attention(*parts, sharding=sharding, causal=True, out=out) is out
        assert_close(out.to(projection.dtype), expected_part(sharding, call)[0])
        assert padded[..., DIM:].isnan().all()
        assert torch.equal(projection, before)


def one_rounding(group):
    sharding, call = zigzag(group), activations(sum(LENGTHS), dtype=torch.bfloat16) | {"causal": True}
    out = check(sharding, call)
    with torch.inference_mode():
        wide = check(sharding, call, sharding=sharding, out=torch.empty_like(out, dtype=torch.float32))
    assert torch.equal(out, wide.bfloat16())


def far_apart_scores(group):
    """One rank's keys outweigh the others' by more than exp can hold."""
    sharding, call = Sharding([60], group=group), activations(1, 60)
    call["q"] += 4
    call["k"][:, 25:30] += 8
    check(sharding, call)


def compiled(group):
    sharding, call = zigzag(group), activations(sum(LENGTHS))

    @torch.compile(backend="eager", fullgraph=True)
    def layer(q, k, v):
        own = [sharding.shard(x) for x in (q * 2, k, v)]
        return sharding.unshard(ring_attention(*own, sharding=sharding, causal=True) + 1)

    expected = expected_part(sharding, call | {"q": call["q"] * 2, "causal": True})[0]
    assert_close(sharding.shard(layer(**call)), expected + 1)


@pytest.mark.parametrize(
    "function", [scoring, other_head_sizes, latent, fp8, views, one_rounding, far_apart_scores, compiled]
)
def test_options_and_arguments(ranks, function):
    ranks.run(3, function)


def on_the_portable_kernels(group, **options):
    call = activations(40, dtype=torch.bfloat16) | options
    check(zigzag(group, [29, 1, 10]), call)


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (9, 2)}], ids=str)
def test_the_triton_kernels(ranks, options):
    ranks.run(2, on_the_portable_kernels, backend="triton", **options)


def on_hopper(group):
    lengths = [3000, 5, 1111]
    for layout in LAYOUTS:
        for sharding, rows in (
            (Sharding(lengths, group=group, layout=layout), [sum(lengths)]),
            (Sharding([2049], group=group, layout=layout), [2, 2049]),
        ):
            for options in ({"causal": True}, {}, {"window": (700, 0)}):
                call = activations(*rows, dim=128, value_dim=128, dtype=torch.bfloat16) | options
                with record_choices() as choices:
                    first = check(sharding, call)
                assert {choice.backend for choice in choices if choice.op == "attention"} == {"hopper"}
                for _ in range(2):  # these take shortcuts
                    assert torch.equal(ring_attention(**own_part(sharding, call), sharding=sharding), first)


@pytest.mark.gpu
@pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("size", [4, NCCL])
def test_every_block_runs_on_hopper(ranks, size):
    ranks.run(size, on_hopper, backend="hopper")


def captured(group):
    sharding = zigzag(group)
    own, other = activations(sum(LENGTHS)), activations(sum(LENGTHS))
    expected = ring_attention(**other, sharding=sharding, causal=True)
    with waiting_forbidden():
        ring_attention(**own, sharding=sharding, causal=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ring_attention(**own, sharding=sharding, causal=True)
    for name, x in other.items():
        own[name].copy_(x)
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_nothing_is_read_back_and_a_graph_replays(ranks):
    ranks.run("nccl", captured)


def test_a_merge_can_write_a_later_part_of_its_stack(backend):
    outs, lses = randn(2, 3, HEADS, 300, dtype=torch.float32), randn(2, HEADS, 3, dtype=torch.float32)
    expected, _ = plait.reference.merge_attention(outs, lses)
    assert_close(plait.merge_attention(outs, lses, out=outs[1])[0], expected)
