"""delta_verify: chains and trees of drafts, which leave the pools and the ring as they were."""

import math
import random

import pytest
import torch

import plait
from plait import reference
from tests.delta import cases
from tests.delta.cases import FINAL, NAN, RAW, fused, replaced, uniform, with_conv, with_norm, with_ring
from tests.delta.draft_cases import TREES, check_verify, pack, room_for, verify_case, with_everything, with_snapshots
from tests.support import assert_close, ints

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.gluon_too(heads=[cases.SQUARE], dtype=[torch.bfloat16, torch.float16]),
]

RULES = pytest.mark.parametrize("rule", ["gdn softplus", "kda bounded"])


def shapes(drafts):
    """A chain, a binary tree and a random forest."""
    numbers = random.Random(drafts)
    rules = (lambda t: t - 1, lambda t: (t - 1) // 2, lambda t: numbers.randrange(-1, t))
    return [[parent_of(t) for t in range(drafts)] for parent_of in rules]


def layer_case(rule, parents=TREES):
    return with_ring(fused(verify_case(rule, parents)), 4, [0, 2, 3])


def check_plain_and_replayed(case):
    check_verify(case)
    check_verify(with_ring(case, 4, [0, 2, 3]))


@pytest.mark.parametrize("rule", FINAL + RAW)
def test_every_rule(rule):
    check_plain_and_replayed(verify_case(rule))


@pytest.mark.parametrize("drafts", [1, 2, 3, 4, 7, 8, 11, 16])
@RULES
def test_numbers_of_drafts(rule, drafts):
    check_verify(with_conv(verify_case(rule, shapes(drafts))))


@RULES
def test_without_parents_the_drafts_are_a_chain(rule):
    case = fused(verify_case(rule)) | {"parents": None}
    out, _ = check_verify(case)
    sequence = {name: value for name, value in cases.cloned(case).items() if name != "parents"}
    assert_close(out, cases.three_ops(reference, sequence))


def test_a_draft_sees_its_ancestors_and_no_others():
    case = fused(verify_case("kda bounded"))
    out, drafts = plait.delta_verify(**case)
    assert drafts.paths.tolist() == [[1, 3, 7, 15, 31], [1, 3, 5, 11, 21], [1, 2, 6, 8, 22]]
    for request, path in ((1, [0, 2, 4]), (1, [0, 1, 3]), (2, [1, 2, 4]), (2, [3])):
        alone = cases.only_requests({name: x for name, x in case.items() if name != "parents"}, [request])
        tokens = {
            name: x[:, path]
            for name, x in cases.named_tensors(alone).items()
            if cases.is_per_request(name) and name != "slots"
        }
        assert_close(out[request, path], cases.three_ops(reference, replaced(alone, tokens))[0])


def test_one_tree_for_all_requests_in_int64():
    case = verify_case("gdn softplus")
    check_verify(case | {"parents": ints(TREES[1], torch.int64).expand(3, -1), "slots": case["slots"].long()})


def test_the_parent_of_a_first_draft_is_ignored():
    check_verify(layer_case("kda bounded", [[first, *tree[1:]] for first, tree in zip((3, -9, 0), TREES, strict=True)]))


@pytest.mark.no_gluon
def test_the_parents_of_absent_drafts_are_ignored():
    parents = [[-1, 0, 1, 99, -7], TREES[1], [-1, 4, 4, 4, 4]]
    check_verify(pack(layer_case("kda bounded", parents), [3, 5, 1]))


@pytest.mark.no_gluon
@pytest.mark.parametrize("lengths", [[1, 5, 3], [0, 4, 0]], ids=str)
@RULES
def test_packed(rule, lengths):
    check_verify(pack(layer_case(rule), lengths, spare=3))


@pytest.mark.no_gluon
def test_packed_with_a_batch_axis():
    case = pack(layer_case("kda bounded"), [1, 5, 3])
    batched = {name: case[name][None] for name in ("q", "k", "v", "g", "beta")}
    check_verify(replaced(case, batched | {"norm.z": case["norm"].z[None]}))


@pytest.mark.no_gluon
@RULES
def test_packed_chains_of_up_to_16(rule):
    check_verify(pack(with_conv(verify_case(rule, shapes(16))), [16, 1, 9]) | {"parents": None})


def test_no_requests_and_no_drafts():
    case = with_everything(verify_case("kda bounded"))
    check_verify(cases.only_requests(case, []))
    check_verify(pack(case, [0, 0, 0]))
    check_verify(verify_case("kda bounded", [[], [], []]))


@pytest.mark.parametrize("per_request", [False, True])
def test_cursors_go_by_slot_or_by_request(per_request):
    case = verify_case("kda bounded", slots=[2, 0, 1]) | {"state": cases.pool(3)}
    check_verify(with_ring(case, 4, [1, 2, 3], flush=[1, 0, 0], per_request=per_request))


@pytest.mark.parametrize(
    ("rule", "records"),
    [
        ("gdn softplus", 16),
        ("kda bounded", 16),
        ("kda bounded", 32),
        pytest.param("kda bounded", 35, marks=pytest.mark.no_gluon),
        ("gdn softplus", 1),
    ],
)
def test_ring_lengths(rule, records):
    check_verify(with_ring(verify_case(rule), records, [0, records // 2, records - 1]))


@pytest.mark.parametrize("heads", [*cases.MODEL_SIZES, cases.Heads(2, 2, 7, 3)], ids=cases.size_id)
@RULES
def test_head_sizes(rule, heads):
    check_verify(with_ring(fused(verify_case(rule, TREES[1:2], heads=heads)), 4, [3]))


@pytest.mark.parametrize(
    ("rule", "dtype"), [("gdn softplus", torch.float32), ("kda softplus", torch.float32), ("kda", torch.float16)]
)
def test_other_dtypes(rule, dtype):
    check_verify(with_ring(fused(verify_case(rule, shapes(16)[::2], dtype=dtype)), 4, [0, 3]))


@RULES
def test_bf16_pool(rule):
    case = verify_case(rule, TREES[1:2])
    check_verify(with_everything(case | {"state": case["state"].bfloat16()}, cursors=[2]))


def test_other_options():
    case = verify_case("gdn softplus", slots=[0, 1, 2])
    options = {"slots": None, "beta_gate": "double_sigmoid", "normalize_qk": False, "scale": 0.7}
    check_verify(case | options | {"k": case["k"] / 5})


def test_norm_alone_with_a_sigmoid():
    check_verify(with_norm(verify_case("kda bounded"), eps=0.05, activation="sigmoid"))


@pytest.mark.parametrize(("key_heads", "value_heads"), [(3, 3), (2, 6)])
def test_head_groupings(key_heads, value_heads):
    heads = cases.USUAL._replace(key_heads=key_heads, value_heads=value_heads)
    check_verify(with_ring(fused(verify_case("kda bounded", TREES[1:2], heads=heads)), 4, [2]))


@pytest.mark.parametrize(("width", "history"), [(4, 6), (2, 1), (1, 0)])
def test_widths_and_longer_histories(width, history):
    check_verify(with_snapshots(with_conv(verify_case("gdn softplus", TREES[:1]), width, history)))


def test_three_weights_and_a_transposed_state_with_no_bias_or_activation():
    case = with_conv(verify_case("kda bounded"))
    weight, state, *_ = case["conv"]
    weights = tuple(part.float().T.contiguous().T for part in weight.split(cases.channel_counts(case)))
    check_verify(case | {"conv": plait.Conv(weights, state.mT.contiguous().mT, None, None)})


@RULES
def test_snapshots(rule):
    check_verify(with_snapshots(verify_case(rule)))


def test_snapshots_of_sixteen_drafts_without_the_convolutions():
    case = with_everything(verify_case("kda bounded", shapes(16)[2:]), cursors=[2])
    check_verify(case | {"conv_snapshots": None})


@pytest.mark.no_gluon
def test_snapshots_set_the_room_of_packed_chains():
    _, drafts = check_verify(pack(with_snapshots(verify_case("gdn softplus")), [2, 5, 0]) | {"parents": None})
    assert drafts.paths.shape == (3, 5)


@pytest.mark.parametrize(
    "lengths", [None, pytest.param([4, 5, 2], marks=pytest.mark.no_gluon)], ids=["dense", "packed"]
)
def test_drafts_and_out_are_reused(lengths):
    case = with_ring(fused(verify_case("kda bounded", slots=[1, -1, 2])), 4, [0, 2, 3])
    case = case if lengths is None else pack(case, lengths, spare=2)
    room, given = room_for(case, spare=2), torch.full_like(case["v"], NAN)
    spare_rows = cases.cloned({"drafts": plait.Drafts(*(x[3:] for x in room))})
    out, drafts = check_verify(case | {"drafts": room, "out": given})
    assert out is given
    assert [x.data_ptr() for x in drafts] == [x.data_ptr() for x in room]
    cases.assert_unchanged({"drafts": plait.Drafts(*(x[3:] for x in room))}, spare_rows)


def test_requests_may_share_a_slot():
    check_verify(with_ring(fused(verify_case("kda bounded", slots=[2, 2, 2])), 4, [2, 2, 2]))


@pytest.mark.parametrize(("slots", "pad_slot"), [([3, -1, 0], -1), ([3, 0, 1], 0)], ids=str)
def test_padding_and_unused_slots_may_hold_anything(slots, pad_slot):
    case = verify_case("kda bounded", [TREES[0], [9] * 5, TREES[2]], slots=slots) | {"pad_slot": pad_slot}
    case = with_everything(case, cursors=[1, 99, 3])
    for slot in {0, 1, 2, 3, 4} - {slots[0], slots[2]}:
        case["state"][slot] = case["conv"].state[slot] = NAN
    for x in (*(case[name] for name in ("q", "k", "v", "g", "beta")), case["norm"].z):
        x[1] = NAN
    check_verify(case)


def sixteen_drafts(rule, dtype=torch.bfloat16):
    """A chain and a forest, on a ring."""
    return with_ring(verify_case(rule, shapes(16)[::2], dtype=dtype), 4, [0, 3])


@pytest.mark.parametrize("g", [0, -5, -100, -math.inf])
@pytest.mark.parametrize("rule", FINAL)
def test_constant_decay(rule, g):
    case = sixteen_drafts(rule)
    case["g"].fill_(g)
    check_verify(case)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize("g", [-20, -1e30, -math.inf])
@pytest.mark.parametrize("rule", FINAL)
def test_weak_decay_beside_strong_decay(rule, g, dtype):
    case = sixteen_drafts(rule, dtype)
    for decays in (case["g"], case["ring"].g):
        decays[uniform(*decays.shape) < 0.15] = g
    check_verify(case)


@pytest.mark.parametrize("g", [-6, -math.inf])
def test_some_channels_always_decay_strongly(g):
    case = sixteen_drafts("kda")
    case["g"][..., ::3] = g
    check_verify(case)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize(("beta", "noise"), [(1.0, 0), (0.99, 0.01), (2.0, 0)])
@pytest.mark.parametrize("rule", FINAL)
def test_repeated_keys(rule, beta, noise, dtype):
    case = verify_case(rule, shapes(16)[::2], dtype=dtype)
    case["k"] = case["k"][:, :1] + noise * case["k"]
    case["state"].zero_()  # or reading it would drown the drafts' own terms
    case["g"].fill_(-1e-4)
    case["beta"].fill_(beta)
    check_verify(case)


@RULES
def test_saturated_gates(rule):
    case = verify_case(rule)
    check_plain_and_replayed(case | {"g": 100 * case["g"], "beta": 100 * case["beta"]})


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_values_beyond_the_range_of_fp16(size):
    case = verify_case("kda bounded")
    case = with_ring(case | {"v": size * case["v"], "state": size * case["state"]}, 4, [0, 2, 3])
    case["ring"].d.mul_(size)
    check_verify(case)


@pytest.mark.parametrize("size", [0, 1e-4, 1e4])
def test_q_and_k_of_any_length_are_normalised(size):
    case = verify_case("kda")
    case["q"][:, ::2] *= size
    case["k"][:, ::3] *= size
    check_verify(case)
