"""The distributed functions under Inductor and `torch.library.opcheck`, on real ranks."""

import contextlib
from unittest import mock

import pytest
import torch

import plait
from plait import distributed
from plait.distributed import Sharding, conv, residual
from plait.distributed.delta import ops as delta
from tests.compile.inductor import assert_no_kernels, generating
from tests.compile.model import CHANNELS, DIM, HEADS, HIDDEN, MOST_TOKENS, SLOTS, stacked
from tests.composition import OpCalls, assert_same, check_op, copied
from tests.distributed.ranks import NCCL
from tests.support import DEVICE, ints, randn

_FUNCTIONS = (
    "ring_attention",
    "causal_conv",
    "delta_prefill",
    "attn_residual_all_gather",
    "attn_residual_reduce_scatter",
)
OPS = [f"distributed_{name}" for name in (*_FUNCTIONS, "shard", "unshard", "positions")]
OPS += ["delta_fold", "delta_correct", "delta_store"]


def pools():
    return {name: x for name, x in stacked(2).items() if name in ("state", "conv_state", "bank")}


def batch(group, lengths, owned):
    """`owned` is each rank's number of tokens in the residuals."""
    sharding = Sharding(lengths, group=group, layout="zigzag")
    x = {
        "rows": randn(sum(lengths), HEADS, DIM),
        "gates": sharding.shard(randn(sum(lengths), HEADS)),
        "qkv": sharding.shard(randn(sum(lengths), CHANNELS)),
        "slots": ints(torch.randperm(SLOTS)[: len(lengths)].tolist()),
        "conv_weight": randn(CHANNELS, 4),
        "prefix": randn(owned, HIDDEN) + group.rank(),
        "score_weight": randn(HIDDEN) / 8,
    }
    return x, sharding


def step(x, sharding, state, conv_state, bank):
    rows, gates, pooled = sharding.shard(x["rows"]), x["gates"], {"sharding": sharding, "slots": x["slots"]}
    outs = [
        sharding.positions(DEVICE),
        distributed.causal_conv(x["qkv"], x["conv_weight"], None, conv_state[1], **pooled),
    ]
    options = {"gate": plait.Gate(None), "beta_gate": "sigmoid", **pooled}
    outs.append(sharding.unshard(distributed.delta_prefill(rows, rows, rows, gates, gates, state[1], **options)))
    outs += distributed.ring_attention(rows, rows, rows, sharding=sharding, window=(9, 0), return_lse=True)
    mix = bank[1, : len(x["prefix"])], x["score_weight"]
    whole = distributed.attn_residual_all_gather(x["prefix"], *mix, nvb=1, write_prefix=True, group=sharding.group)
    return [*outs, whole, *distributed.attn_residual_reduce_scatter(whole, *mix, nvb=2, group=sharding.group)]


@contextlib.contextmanager
def addresses():
    """Yields a list of those of the pools that the ops get."""
    seen = []

    def noting(op, name):
        run = op._eager
        return mock.patch.object(op, "_eager", lambda **given: seen.append(given[name].data_ptr()) or run(**given))

    with (
        noting(conv._OP, "state"),
        noting(delta._OP, "state"),
        noting(residual._GATHER, "bank"),
        noting(residual._SCATTER, "bank"),
    ):
        yield seen


@torch.inference_mode()
def one_graph(group):
    memory = pools()
    twin, compiled = copied(memory), torch.compile(step, fullgraph=True, dynamic=True)
    with generating() as sources:
        for lengths, owned in [([31, 5, 9, 1, 1, 2, 9], 11), ([70, 3], 5), ([8, 0, 12, 21], MOST_TOKENS // 2)]:
            x, sharding = batch(group, lengths, owned)
            with addresses() as seen:
                actual = compiled(x, sharding, **memory)
            assert seen == [memory[name][1].data_ptr() for name in ("conv_state", "state", "bank", "bank")]
            assert_same([*actual, *memory.values()], [*step(x, sharding, **twin), *twin.values()])
    assert len(sources) == 1
    assert_no_kernels(sources)


@pytest.mark.parametrize("size", [2, NCCL])
def test_one_graph_serves_every_sharding_in_place(ranks, size):
    ranks.run(size, one_graph)


def unused_results(group):
    """Rank 0 drops the first call's result, and needs the last's first. Rank 1 runs them eagerly."""

    def three_calls(first, second, third, sharding):
        return sharding.unshard(first), distributed.ring_attention(*second, group=group), sharding.unshard(third)

    sharding = Sharding([8], group=group)
    arguments = randn(4, 3), randn(3, 1, 4, HEADS, DIM), randn(4, 3), sharding
    expected = three_calls(*arguments)[:0:-1]
    if group.rank():
        three_calls(*arguments)
        return
    with generating():
        assert_same(torch.compile(lambda *given: three_calls(*given)[:0:-1], fullgraph=True)(*arguments), expected)


def test_collectives_keep_their_order_and_are_never_dropped(ranks):
    ranks.run(2, unused_results, check=True)


def mistakes(group):
    torch.compiler.reset()
    rows, sharding = randn(4 + group.rank(), HEADS, DIM), Sharding([8], group=group)
    compiled = torch.compile(distributed.ring_attention, fullgraph=True, backend="aot_eager")
    with pytest.raises(plait.InputError, match="on rank 1, q has 5 tokens, but sharding gives rank 1 4"):
        compiled(rows, rows, rows, sharding=sharding)
    with pytest.raises(Exception, match="q needs a gradient"):
        compiled(rows.clone().requires_grad_(), rows, rows, sharding=sharding)


def test_a_compiled_call_is_checked_like_an_eager_one(ranks):
    ranks.run(2, mistakes, check=True)


def on_the_default_group(group):
    torch.compiler.reset()
    arguments = randn(3, HIDDEN) + group.rank(), randn(3, 2, HIDDEN), randn(HIDDEN) / 8
    compiled = torch.compile(distributed.attn_residual_all_gather, fullgraph=True, backend="eager")
    assert_same([compiled(*arguments, nvb=2)], [distributed.attn_residual_all_gather(*arguments, nvb=2)])


def test_the_group_defaults_to_all_ranks(ranks):
    ranks.run(4, on_the_default_group)


def built_inside(group):
    def own_part(x):
        return Sharding([len(x)], group=group).shard(x)

    x = randn(6, 3)
    assert_same([torch.compile(own_part, backend="eager")(x)], [own_part(x)])


def test_building_a_sharding_only_breaks_a_graph(ranks):
    ranks.run(2, built_inside)


def checked_ops(group):
    (x, sharding), recorder = batch(group, [31, 5], 3), OpCalls()

    def recording(graph, inputs):
        def run(*arguments):
            with recorder:
                return graph(*arguments)

        return run

    torch.compiler.reset()
    torch.compile(step, fullgraph=True, backend=recording)(x, sharding, **pools())
    with recorder:  # for the ops inside
        step(x, sharding, **pools())
    calls = {op._opname: (op, arguments) for op, arguments in recorder.calls}
    for name in OPS:
        if name.startswith("distributed_") or name in calls:
            check_op(*calls[name])
    return set(calls)


def test_opcheck(ranks):
    assert set(OPS) <= set().union(*ranks.run(2, checked_ops))
