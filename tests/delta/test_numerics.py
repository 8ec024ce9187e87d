"""Inputs on which a chunked delta rule tends to overflow or lose accuracy, and the meaning of each gate."""

import math

import pytest
import torch

import plait
from plait import reference
from tests.delta import cases
from tests.delta.cases import FINAL, SQUARE, check, decode_case, prefill_case, uniform, with_ring
from tests.delta.draft_cases import verify_case
from tests.support import assert_close, ints, randn

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.gluon_too]


@pytest.mark.parametrize("g", [0, -3, -5, -20, -100, -math.inf])
@pytest.mark.parametrize("rule", FINAL)
def test_constant_decay(rule, g):
    case = prefill_case(rule, [64, 70])
    case["g"].fill_(g)
    check(plait.delta_prefill, case)


@pytest.mark.parametrize("g", [-5, -20, -100, -1e30, -math.inf])
@pytest.mark.parametrize("rule", FINAL)
def test_weak_decay_beside_strong_decay(rule, g):
    # Strong decay everywhere leaves only each token's own term. This keeps the others large enough to be checked.
    case = prefill_case(rule, [130])
    case["g"][uniform(*case["g"].shape) < 0.1] = g
    check(plait.delta_prefill, case)


@pytest.mark.no_gluon
@pytest.mark.parametrize("rule", ["gdn", "kda softplus"])
def test_fp32_keeps_weak_decay_that_follows_strong_decay(rule):
    case = prefill_case(rule, [64], dtype=torch.float32)
    case["g"][:20] = -1000 if rule == "gdn" else 1000
    check(plait.delta_prefill, case)


@pytest.mark.parametrize("rule", cases.RAW)
def test_saturated_gates(rule):
    case = prefill_case(rule, [70])
    check(plait.delta_prefill, case | {"g": 100 * case["g"], "beta": 100 * case["beta"]})
    case = decode_case(rule, 3)
    check(plait.delta_decode, case | {"g": 100 * case["g"], "beta": 100 * case["beta"]})


@pytest.mark.parametrize("lower_bound", [-0.1, -5.0, -30.0])
def test_gate_held_at_its_lower_bound(lower_bound):
    case = prefill_case("kda bounded", [70])
    case["g"][:, :, ::2] = 50
    check(plait.delta_prefill, case | {"gate": case["gate"]._replace(lower_bound=lower_bound)})


@pytest.mark.parametrize(("beta", "noise"), [(1.0, 0), (0.99, 0), (0.9, 0.33)])  # noise 0.33 is a cosine of 0.9
@pytest.mark.parametrize("rule", FINAL)
def test_repeated_keys(rule, beta, noise):
    case = prefill_case(rule, [64, 130])
    case["k"] = case["k"][:1] + noise * case["k"]
    case["g"].fill_(-1e-4)
    case["beta"].fill_(beta)
    check(plait.delta_prefill, case)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("rule", FINAL)
def test_nothing_is_written_beside_a_repeated_key(rule, dtype):
    # No token ever corrects that part of a state. It must stay under 1e-2 while its square grows over a million tokens.
    tokens = 128
    case = prefill_case(rule, [tokens], has_state=[False], dtype=dtype)
    case["k"] = case["k"][:1].expand_as(case["k"]).contiguous()
    case["g"].zero_()
    plait.delta_prefill(**case)
    state, key = case["state"][1].double(), torch.nn.functional.normalize(case["k"][0, 0].double(), dim=0)
    assert_close(state, (state @ key)[..., None] * key, 1e-2 * math.sqrt(tokens / 1e6))


@pytest.mark.parametrize("rule", ["gdn", "kda", "kda bounded"])
def test_similar_keys_under_uneven_decay(rule):
    # Their updates nearly cancel. Half of the usual tolerance leaves room for the unluckiest head.
    case = prefill_case(rule, [256], has_state=[False], heads=SQUARE)
    case["k"] = case["k"][:1] + 0.01 * case["k"]
    case["beta"].fill_(10 if "gate" in case else 1)
    assert_close(plait.delta_prefill(**cases.cloned(case)), reference.delta_prefill(**case), 5e-3)


@pytest.mark.parametrize("g", [-6, -20, -math.inf])
def test_similar_keys_with_strong_decay_in_a_few_channels(g):
    # Those channels put every chunk on the path for steep decay, while the others keep distant tokens large.
    case = prefill_case("kda", [256], has_state=[False], heads=SQUARE)
    case["k"] = case["k"][:1] + 0.01 * case["k"]
    case["g"][..., 3::16] = g
    case["beta"].fill_(1)
    check(plait.delta_prefill, case)


@pytest.mark.parametrize("strong", [slice(0, 8), slice(8, 16), slice(13, 22), slice(24, 32)], ids=str)
def test_channels_that_decay_strongly_for_part_of_a_chunk(strong):
    case = prefill_case("kda", [96], heads=SQUARE)
    case["g"].unflatten(0, (3, 32))[:, strong, :, ::2] = -20
    check(plait.delta_prefill, case)


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("size", [1e-6, 1e6])
@pytest.mark.parametrize("rule", FINAL)
def test_values_beyond_the_range_of_fp16(rule, size, has_state):
    case = prefill_case(rule, [70], has_state=[has_state])
    check(plait.delta_prefill, case | {"v": size * case["v"], "state": size * case["state"]})


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_decode_of_values_beyond_the_range_of_fp16(size):
    case = decode_case("kda bounded", 2)
    case |= {"v": size * case["v"], "state": size * case["state"]}
    check(plait.delta_decode, case)
    case = with_ring(case, 4, [2, 3])
    case["ring"].d.mul_(size)
    check(plait.delta_decode, case)


@pytest.mark.parametrize("size", [0, 1e-4, 1e4])
@pytest.mark.parametrize("rule", FINAL)
def test_q_and_k_of_any_length_are_normalised(rule, size):
    for op, case in ((plait.delta_prefill, prefill_case(rule, [70])), (plait.delta_decode, decode_case(rule, 4))):
        case["q"][::2] *= size
        case["k"][::3] *= size
        check(op, case)


@pytest.mark.parametrize("values", [1e-3, 1e3])
@pytest.mark.parametrize("rule", FINAL)
def test_fp16_keys_of_any_length_keep_updates_in_range(rule, values):
    case = prefill_case(rule, [130], dtype=torch.float16)
    sizes = torch.tensor([0, 1e-6, 1e-4, 1e-2, 1, 1e2, 1e4]).to(case["k"]).repeat(19)[:130, None, None]
    case["q"] *= sizes.flip(0)
    case["k"] *= sizes
    check(plait.delta_prefill, case | {"v": values * case["v"], "state": values * case["state"]})


@pytest.mark.parametrize("rule", FINAL)
def test_unnormalised_fp16_keys_down_to_zero(rule):
    case = prefill_case(rule, [130], dtype=torch.float16)
    sizes = torch.tensor([0, 1e-7, 1e-6, 1e-3, 0.08]).to(case["k"]).repeat(26)[:, None, None]
    case["k"] *= sizes
    case["q"][::3] = 0
    check(plait.delta_prefill, case | {"normalize_qk": False})


@pytest.mark.parametrize("rule", FINAL)
def test_replay_of_records_with_strong_decay(rule):
    case = with_ring(decode_case(rule, 3), 4, [3, 2, 3])
    for slot, record, g in ((3, 1, -math.inf), (2, 0, -100), (1, 2, -5)):
        case["ring"].g[slot, :, record] = g
    check(plait.delta_decode, case)


def verify_and_commit(**case):
    plait.delta_commit(case["state"], plait.delta_verify(**case)[1], ints([0]), slots=case["slots"])


def one_token(path, rule, heads=None):
    """An op, and the arguments that take one token through it and leave the state in slot 1."""
    if path == "prefill":
        return plait.delta_prefill, prefill_case(rule, [1], heads=heads)
    if path == "verify":
        return verify_and_commit, verify_case(rule, [[-1]], heads=heads)
    case = decode_case(rule, 1, heads=heads)
    return plait.delta_decode, with_ring(case, 4, [0], flush=[1]) if path == "replay" else case


def applied_log_decay(op, case):
    case["k"].zero_()
    case["state"].fill_(1)
    op(**case)
    return case["state"][1].log()


PATHS = pytest.mark.parametrize("path", ["prefill", "decode", "replay", "verify"])


@PATHS
@pytest.mark.parametrize("rule", FINAL)
def test_g_is_a_natural_log(path, rule):
    op, case = one_token(path, rule)
    case["g"].fill_(-0.5)
    assert (applied_log_decay(op, case) + 0.5).abs().max() < 1e-4


@PATHS
def test_bounded_gate_is_a_sigmoid_and_not_a_clamp(path):
    op, case = one_token(path, "kda bounded")
    for x in (case["g"], case["gate"].A_log, case["gate"].dt_bias):
        x.zero_()
    assert (applied_log_decay(op, case) + 2.5).abs().max() < 1e-4


@PATHS
def test_beta_is_not_rounded_to_bf16(path):
    op, case = one_token(path, "kda bounded", SQUARE)
    case["state"].zero_()
    case["beta"].fill_(0.5)
    case["k"].zero_()[..., 0] = 1
    v = case["v"].copy_(randn(*case["v"].shape)).flatten(0, -2).float()
    op(**case)
    # The state's first column is beta * v. A fit over all of v averages out the rounding of single products.
    beta = (case["state"][1, :, :, 0] * v).sum() / v.square().sum()
    assert abs(beta - 0.622459) < 5e-4, "bf16 would give 0.621094"
