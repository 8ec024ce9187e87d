"""The delta rule on real groups equals the reference on the whole batch, in its output and in every rank's pool."""

import functools
from unittest import mock

import pytest
import torch

import plait
from plait import distributed, reference
from plait.core.op import record_choices
from tests.delta import cases
from tests.delta.cases import GROUPED, Heads
from tests.delta.long_cases import in_fp32, long_case
from tests.distributed import sharded
from tests.distributed.ranks import GROUPS, NCCL
from tests.distributed.sharded import check, dirtied, without
from tests.support import DEVICE, ON_HOPPER, assert_close, ints

LAYOUTS = ["contiguous", "zigzag"]
# Sequences that cross every rank, two of them and none, with empty ones and padding between them.
LENGTHS = [3, 0, 90, 1, 21, 2, 0, 19]
SLOTS = [4, 5, 9, 0, -1, -1, -1, 2]
HAS_STATE = [True, False, True, False, True, True, True, False]


def mixed(rule, **options):
    options = {"slots": SLOTS, "has_state": HAS_STATE, "dtype": torch.float32} | options
    return dirtied(cases.prefill_case(rule, LENGTHS, **options))


def dense(rule, batch, tokens):
    return cases.tokens(rule, batch, tokens, dtype=torch.float32) | {"state": cases.pool(batch + 1)}


def packed(group, rule, layout, **options):
    check(group, mixed(rule, **options), layout)


@pytest.mark.parametrize("size", GROUPS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rule", ["gdn", "kda bounded"])
def test_a_packed_batch(ranks, size, rule, layout):
    """With two heads, the larger groups have ranks that fold none."""
    ranks.run(size, packed, rule, layout)


def test_heads_that_the_ranks_do_not_divide(ranks):
    ranks.run(4, packed, "gdn softplus", "zigzag", heads=GROUPED, check=True)


def on_kernels(group, rule, layout, dtype):
    case = cases.prefill_case(rule, [40, 9, 2], slots=[3, -1, 0], has_state=[True, True, False], dtype=dtype)
    with record_choices() as choices:
        check(group, dirtied(case), layout)
    assert {choice.backend for choice in choices} == {"triton"}
    return {choice.op for choice in choices}


@pytest.mark.parametrize(
    ("size", "rule", "layout", "dtype"),
    [(2, "kda", "zigzag", torch.bfloat16), (3, "gdn", [5, 15, 31], torch.float32), (2, "gdn", [43, 8], torch.float16)],
)
def test_the_triton_kernels(ranks, size, rule, layout, dtype):
    ops = ranks.run(size, on_kernels, rule, layout, dtype, backend="triton")
    assert ops[1] == {"delta_prefill", "delta_fold", "delta_correct", "delta_store"}


def wide_keys(group):
    """The fold takes such an M in slabs, and the correction its values in tiles."""
    check(group, cases.prefill_case("gdn", [6], heads=Heads(1, 1, 160, 72)), "contiguous")


def test_keys_too_wide_for_one_product(ranks):
    ranks.run(2, wide_keys, backend="triton")


def contiguous_shards(group, sizes, batch):
    check(group, dense("kda", batch, sum(sizes)), sizes, told=False)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("sizes", [[30, 9], [0, 7, 1], [5, 0, 66, 0], [0, 0, 4], [0, 0]], ids=str)
def test_dense_shards_need_no_sharding(ranks, sizes, batch):
    ranks.run(len(sizes), contiguous_shards, sizes, batch)


def in_place(group, layout, strided):
    def prepare(case):
        if strided:
            case |= {name: case[name].transpose(1, 2).contiguous().transpose(1, 2) for name in "qkv"}
        outs.append(case["v"])
        return case | {"out": case["v"]}

    outs, case = [], dense("gdn", 2, 29)
    case["state"] = case["state"].mT.contiguous().mT
    out = check(group, case, layout, prepare=prepare)
    assert torch.equal(outs[0], sharded.sharding_of(case, group, layout).shard(out, 1))


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_dense_batch_in_place_on_a_transposed_pool(ranks, layout, strided):
    ranks.run(3, in_place, layout, strided)


def short_keys(case):
    return case | {"k": case["k"] / 8, "normalize_qk": False, "scale": 0.7}


OPTIONS = {
    "no pool": lambda case: without(case, "state", "slots", "has_state"),
    "no slots": lambda case: without(case, "slots", "has_state") | {"state": cases.pool(len(LENGTHS))},
    "a shared slot that is only read": lambda case: (
        case | {"slots": case["slots"].clamp(max=0) + 4, "update_state": 0} | {"state": cases.pool(5)}
    ),
    "pad_slot": lambda case: case | {"slots": case["slots"].clamp(min=0).long(), "pad_slot": 0},
    "compute_padding": lambda case: case | {"compute_padding": True},
    "only padding and no slot": lambda case: case | {"slots": ints([-1] * len(LENGTHS)), "state": cases.pool(0)},
    "a bf16 pool": lambda case: case | {"state": case["state"].bfloat16()},
    "no norm": short_keys,
}


def with_option(group, option):
    for layout in LAYOUTS:
        check(group, OPTIONS[option](mixed("gdn")), layout)


@pytest.mark.parametrize("option", OPTIONS)
def test_options(ranks, option):
    ranks.run(3, with_option, option)


def make_hard(case, hardship):
    if hardship == "strong decay":
        case["g"].fill_(-20).flatten()[::7] = -torch.inf
    else:
        case["g"].zero_()
    if hardship == "repeated keys":
        case["k"][:] = case["k"][0].clone()
        case["beta"].fill_(0.99)
    return case


def hard(group, rule, hardship):
    for dtype in (torch.float32, torch.bfloat16):
        check(group, make_hard(cases.prefill_case(rule, [130], dtype=dtype), hardship), "zigzag")


@pytest.mark.parametrize("rule", cases.FINAL)
@pytest.mark.parametrize("hardship", ["no decay", "strong decay", "repeated keys"])
def test_hard_numerics(ranks, rule, hardship):
    ranks.run(4, hard, rule, hardship)


def under_low_precision(group):
    def run(**case):
        torch.set_float32_matmul_precision("medium")
        try:
            with torch.autocast(DEVICE, torch.bfloat16), torch.inference_mode():
                return sharded.across(sharding, **case)
        finally:
            torch.set_float32_matmul_precision("highest")

    case = mixed("gdn")
    sharding = sharded.sharding_of(case, group, "zigzag")
    cases.check(plait.delta_prefill, case, run)
    cases.check(plait.delta_prefill, case, functools.partial(sharded.across, sharding))  # on what that one cached


def test_autocast_and_tf32_change_nothing(ranks):
    ranks.run(2, under_low_precision)


def own_pools(group):
    """Only the rank with a sequence's first token holds its state, and each rank has its own slot for it."""
    case = cases.prefill_case("gdn", [20], slots=[0], dtype=torch.float32)
    expected = cases.cloned(case)
    want = reference.delta_prefill(**expected)
    if rank := group.rank():
        case |= {"state": torch.full_like(case["state"], cases.NAN), "slots": ints([rank])}
    assert_close(sharded.across(sharded.sharding_of(case, group, "contiguous"), **case), want)
    assert_close(case["state"][rank], expected["state"][0])


def test_the_ranks_pools_need_not_be_alike(ranks):
    ranks.run(3, own_pools, check=True)


def slot_out_of_range(group):
    case = cases.prefill_case("gdn", [9, 8], slots=[4, 1], dtype=torch.float32)
    run = functools.partial(sharded.across, sharded.sharding_of(case, group, [4, 13]))
    with mock.patch("plait.core.op.reads_values", return_value=False):
        cases.check_poisoned(run, case, 0, slice(0, 9), reference.delta_prefill)


def test_an_unchecked_slot_out_of_range_gives_nan_and_touches_nothing(ranks):
    ranks.run(2, slot_out_of_range, backend="triton")


def long_prompt(group, rule, layout, hardship):
    """Every case of a rule has the same dtypes and options, so it compiles one Hopper kernel."""
    lengths = [3000 * group.size() + 11, 700, 30]
    case = long_case(rule, lengths, slots=[3, 0, -1], has_state=[True, False, True], heads=cases.SQUARE)
    if hardship:
        case["gate"].dt_bias.fill_(-40 if hardship != "strong decay" else 20)
    if hardship == "no decay":
        case["beta"].sub_(2)  # or writing would erase the state within a piece
    if hardship == "repeated keys":
        case["k"][:] = case["k"][0].clone()
        case["beta"].fill_(4)
    want = in_fp32(**cases.cloned(dirtied(case)))
    with plait.use_backend("hopper" if ON_HOPPER else "triton"):
        out = sharded.across(sharded.sharding_of(case, group, layout), **cases.cloned(case))
    assert torch.equal(check(group, case, layout, in_fp32), out)
    for stretch, wanted in zip(out.cpu().split(256), want.cpu().split(256), strict=True):
        assert_close(stretch, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", ["gdn softplus", "kda bounded"])
@pytest.mark.parametrize(
    ("size", "layout", "hardship"),
    [
        (2, "contiguous", None),
        (4, "zigzag", None),
        (4, "contiguous", "no decay"),
        (3, "zigzag", "no decay"),
        (2, "zigzag", "strong decay"),
        (3, "contiguous", "repeated keys"),
        ("nccl", "zigzag", None),
    ],
)
def test_long_prompts_in_bf16(ranks, rule, size, layout, hardship):
    ranks.run(size, long_prompt, rule, layout, hardship)


def repeated(group):
    """From the third call on, the kernels are launched by their shortcuts."""
    case = mixed("gdn")
    sharding = sharded.sharding_of(case, group, "zigzag")
    runs = [sharded.local_case(cases.cloned(case), sharding) for _ in range(4)]
    outs = [distributed.delta_prefill(**local, sharding=sharding) for local in runs]
    for out, local in zip(outs, runs, strict=True):
        assert torch.equal(out, outs[0])
        cases.assert_unchanged(local, runs[0])


def test_a_repeated_call_gives_the_same_bits(ranks):
    ranks.run(3, repeated)


def without_waiting(group):
    delta, conv = mixed("gdn"), cases.conv_case(LENGTHS, slots=SLOTS)
    sharding = sharded.sharding_of(delta, group, "zigzag")
    for function, case in ((distributed.delta_prefill, delta), (distributed.causal_conv, conv)):
        local = sharded.local_case(case, sharding)
        function(**local, sharding=sharding)  # which uploads the plan
        torch.cuda.set_sync_debug_mode("error")
        try:
            function(**local, sharding=sharding)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("size", [NCCL])
def test_the_host_does_not_wait_for_the_device(ranks, size):
    ranks.run(size, without_waiting)
