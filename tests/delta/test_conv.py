"""causal_conv."""

import pytest
import torch
from hypothesis import given, strategies

import plait
from tests.delta import cases
from tests.delta.cases import NAN, check, conv_case
from tests.support import assert_close, boundaries, ints, randn

pytestmark = pytest.mark.usefixtures("backend")

DENSE = {"cu_seqlens": None}


def check_conv(case):
    return check(plait.causal_conv, case)


@pytest.mark.parametrize(("width", "history"), [(4, 3), (4, 4), (2, 5), (1, 0), (5, 4)])
def test_sequences_longer_and_shorter_than_the_history(width, history):
    lengths, has_state = [1, 2, 3, 4, 70, 1, 2], [True] * 5 + [False] * 2
    check_conv(conv_case(lengths, has_state=has_state, width=width, history=history))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_dtypes(dtype):
    check_conv(conv_case([9, 2], dtype=dtype))


def test_fp32_weights_and_state_with_bf16_inputs():
    case = conv_case([9, 2])
    check_conv(case | {name: case[name].float() for name in ("weight", "bias", "state")})


def test_many_channels():
    check_conv(conv_case([5, 1], channels=1100))


def test_state_holds_the_inputs_exactly():
    case = conv_case([9], history=4)
    plait.causal_conv(**case)
    assert torch.equal(case["state"][1], case["x"][-4:].T)


@pytest.mark.parametrize("history", [3, 4])
def test_one_token_each(history):
    check_conv(conv_case([1, 1, 1, 1], slots=[3, -1, 0, -1], history=history) | DENSE | {"has_state": None})


def test_transposed_x_and_state():
    case = conv_case([9, 9], history=4) | DENSE | {"slots": None, "has_state": None}
    case |= {"x": randn(2, 40, 9).mT, "state": randn(2, 4, 40).mT}
    assert check_conv(case).stride() == case["x"].stride()


def test_packed_with_a_batch_axis():
    case = conv_case([9, 2])
    check_conv(case | {"x": case["x"][None]})


def test_no_state_bias_or_activation():
    check_conv({"x": randn(11, 40), "weight": randn(40, 4), "cu_seqlens": boundaries([9, 2]), "activation": None})


@pytest.mark.parametrize(("slots", "pad_slot"), [([3, -1, 0, -1], -1), ([3, 0, 1, 0], 0)], ids=str)
def test_padding_and_spare_rows_output_zeros(slots, pad_slot):
    case = conv_case([5, 2, 3, 70], slots=slots, spare=3) | {"pad_slot": pad_slot}
    case["x"][5:7] = case["x"][-3:] = NAN
    check_conv(case)


def test_new_request_ignores_a_slot_of_nan():
    case = conv_case([1, 9], has_state=[False, False])
    case["state"].fill_(NAN)
    check_conv(case)
    assert case["state"][1:3].isfinite().all()


@pytest.mark.parametrize("lengths", [[5, 0], [0], []], ids=str)
def test_empty_requests_keep_their_state(lengths):
    check_conv(conv_case(lengths, has_state=[length > 0 for length in lengths]))


def test_pieces_continue_like_one_conv1d():
    case = conv_case([12], has_state=[False], dtype=torch.float32)
    x, outs = case["x"], []
    for start, end in ((0, 2), (2, 3), (3, 11), (11, 12)):
        piece = {"x": x[start:end], "cu_seqlens": boundaries([end - start]), "has_state": ints([start], torch.bool)}
        outs.append(plait.causal_conv(**case | piece))
    weight, bias = case["weight"].double()[:, None], case["bias"].double()
    whole = torch.nn.functional.conv1d(x.double().T, weight, bias, padding=3, groups=40)[:, :12].T
    assert_close(torch.cat(outs), torch.nn.functional.silu(whole))


@given(batch=cases.batches(strategies.integers(0, 5) | strategies.integers(0, 140)))
def test_random_batches(batch):
    lengths, options = batch
    check_conv(conv_case(lengths, **options))
