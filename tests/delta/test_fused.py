"""delta_decode as a layer's whole step, with its convolution and its gated norm."""

import pytest
import torch

import plait
from plait import reference
from tests.delta import cases
from tests.delta.cases import NAN, Heads, check, decode_case, fused, replaced, with_conv, with_norm, with_ring
from tests.support import DEVICE, assert_close

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.gluon_too]

RULES = pytest.mark.parametrize("rule", ["gdn softplus", "kda bounded"])


def check_decode(case):
    return check(plait.delta_decode, case)


def check_plain_and_replayed(case):
    """Of the three requests, one starts a ring, one adds to it and one fills it."""
    check_decode(case)
    check_decode(with_ring(case, 4, [0, 2, 3]))


@pytest.mark.parametrize("stages", [with_conv, with_norm, fused])
@RULES
def test_either_stage_or_both(rule, stages):
    check_plain_and_replayed(stages(decode_case(rule, 3)))


@pytest.mark.parametrize(("key_heads", "value_heads"), [(3, 3), (2, 6), (1, 8)])
@RULES
def test_head_groupings(rule, key_heads, value_heads):
    heads = cases.USUAL._replace(key_heads=key_heads, value_heads=value_heads)
    check_plain_and_replayed(fused(decode_case(rule, 3, heads=heads)))


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [1, 300])
def test_heads_that_share_a_key_head_do_not_race_on_its_convolution(requests):
    # A head that came late would convolve over a state that already holds this step's input.
    case = fused(decode_case("gdn softplus", requests, heads=cases.USUAL._replace(value_heads=8)))
    expected = cases.map_tensors(lambda x: x.cpu().clone(), case)
    want = reference.delta_decode(**expected).to(DEVICE)
    runs = [cases.cloned(case) for _ in range(10)]
    outs = torch.stack([plait.delta_decode(**run) for run in runs])
    assert ((outs - want).norm(dim=-1) / want.norm(dim=-1)).max() < 5e-2, "a head is far off"
    assert_close(outs[0], want)
    assert (outs == outs[0]).all()
    assert all(torch.equal(run["conv"].state.cpu(), expected["conv"].state) for run in runs)


@pytest.mark.no_gluon
@pytest.mark.parametrize(
    "heads", [cases.SQUARE, Heads(1, 1, 96, 192), Heads(1, 2, 256, 256), Heads(2, 4, 7, 3)], ids=cases.size_id
)
def test_head_sizes(heads):
    check_plain_and_replayed(fused(decode_case("kda bounded", 3, heads=heads)))


@pytest.mark.parametrize(("rule", "dtype"), [("kda softplus", torch.float32), ("gdn", torch.float16)])
def test_other_dtypes(rule, dtype):
    check_plain_and_replayed(fused(decode_case(rule, 3, dtype=dtype)))


def test_kimi_layout():
    # Three fp32 weights stored [width, channels], a state stored [slots, history, channels], and a sigmoid.
    case = with_norm(with_conv(decode_case("kda bounded", 3)), eps=1e-5, activation="sigmoid")
    weight, state, bias, _ = case["conv"]
    weights = tuple(part.float().T.contiguous().T for part in weight.split(cases.channel_counts(case)))
    case["conv"] = plait.Conv(weights, state.mT.contiguous().mT, bias.float())
    check_plain_and_replayed(replaced(case, {"norm.weight": case["norm"].weight.float()}))


def test_bf16_pool_and_an_fp32_convolution_state():
    case = fused(decode_case("gdn softplus", 3))
    states = {"state": case["state"].bfloat16(), "conv.state": case["conv"].state.float()}
    check_plain_and_replayed(replaced(case, states))


@pytest.mark.parametrize(("width", "history"), [(4, 6), (2, 1), (1, 0), (5, 4)])
def test_widths_and_longer_histories(width, history):
    check_decode(with_conv(decode_case("gdn softplus", 3), width, history))


def test_no_bias_and_no_activation():
    case = with_conv(decode_case("gdn softplus", 3))
    check_decode(case | {"conv": case["conv"]._replace(bias=None, activation=None)})


def test_eps_counts():
    check_decode(with_norm(decode_case("gdn softplus", 3), eps=0.05))


def test_nothing_is_rounded_between_the_stages():
    # A convolution's output rounded to bf16 would leave an error of 2e-3 in a state that is all one update.
    case = with_conv(decode_case("gdn softplus", 3))
    case["state"].zero_()
    expected = cases.cloned(case)
    reference.delta_decode(**expected)
    plait.delta_decode(**case)
    assert_close(case["state"], expected["state"], 5e-4)


@pytest.mark.parametrize(("slots", "pad_slot"), [([3, -1, 0, -1], -1), ([3, 0, 1, 0], 0)], ids=str)
def test_padding_touches_no_slot(slots, pad_slot):
    case = fused(decode_case("kda bounded", 4, slots=slots) | {"state": cases.pool(4), "pad_slot": pad_slot})
    case["state"][2] = case["conv"].state[2] = NAN
    for x in (*(case[name] for name in ("q", "k", "v", "g", "beta")), case["norm"].z):
        x[1] = NAN
    check_decode(case)
    check_decode(with_ring(case, 4, [1, 99, 3, -5], flush=[0, 1, 0, 1]))


def test_no_requests():
    check_decode(with_ring(fused(decode_case("kda bounded", 0)), 4, []))


@pytest.mark.parametrize("replay", [False, True])
def test_out_may_be_v(replay):
    case = fused(decode_case("kda bounded", 3, slots=[0, -1, 1]))
    case = with_ring(case, 4, [1, 0, 3]) if replay else case
    expected = cases.cloned(case)
    want = reference.delta_decode(**expected)
    assert plait.delta_decode(**case, out=case["v"]) is case["v"]
    assert_close(case["v"], want)
    assert torch.equal(case["conv"].state, expected["conv"].state)


def test_steps_equal_the_three_ops_on_the_whole_sequence():
    sequence = fused(cases.tokens("gdn softplus", 2, 6) | {"state": cases.pool(2)})
    want = cases.three_ops(reference, cases.cloned(sequence))
    for step in range(6):
        token = {name: x[:, step] for name, x in cases.named_tensors(sequence).items() if cases.is_per_request(name)}
        assert_close(plait.delta_decode(**replaced(sequence, token)), want[:, step])
