"""delta_prefill: its rules, sizes, batches and extra outputs."""

import pytest
import torch
from hypothesis import given, settings, strategies

import plait
from plait import reference
from tests.delta import cases
from tests.delta.cases import FINAL, MODEL_SIZES, NAN, RAW, WIDE, check, prefill_case, with_outputs
from tests.support import assert_close, boundaries, ints, randn

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.gluon_too(heads=[cases.SQUARE], dtype=[torch.float16])]


def check_prefill(case):
    return check(plait.delta_prefill, case)


@pytest.mark.parametrize("rule", FINAL + RAW)
def test_every_rule(rule):
    check_prefill(prefill_case(rule, [130, 1, 64]))


@pytest.mark.parametrize("heads", [*MODEL_SIZES, cases.GROUPED], ids=cases.size_id)
@pytest.mark.parametrize("rule", ["gdn", "kda bounded"])
def test_model_sizes(rule, heads):
    check_prefill(prefill_case(rule, [65, 7], heads=heads))


@pytest.mark.parametrize(
    ("rule", "dtype"), [("gdn", torch.float32), ("kda softplus", torch.float32), ("kda", torch.float16)]
)
def test_other_dtypes(rule, dtype):
    check_prefill(prefill_case(rule, [70, 3], dtype=dtype))


@pytest.mark.parametrize("rule", FINAL)
def test_bf16_pool_and_int64_indices(rule):
    case = prefill_case(rule, [70, 3], has_state=[True, False])
    case["state"] = case["state"].bfloat16()
    check_prefill(case | {name: case[name].long() for name in ("cu_seqlens", "slots", "has_state")})


@pytest.mark.parametrize("rule", FINAL)
def test_beta_up_to_two(rule):
    case = prefill_case(rule, [130])
    check_prefill(case | {"beta": 2 * case["beta"]})


def test_double_sigmoid():
    check_prefill(prefill_case("gdn softplus", [70]) | {"beta_gate": "double_sigmoid"})


@pytest.mark.parametrize("rule", FINAL)
def test_unnormalised_q_and_k_are_used_as_they_come(rule):
    case = prefill_case(rule, [70])
    # Keys much longer than 1 would make the recurrence itself diverge.
    check_prefill(case | {"q": 30 * case["q"], "k": 0.15 * case["k"], "normalize_qk": False, "scale": 0.7})


def test_flat_dt_bias():
    case = prefill_case("kda bounded", [9])
    check_prefill(case | {"gate": case["gate"]._replace(dt_bias=case["gate"].dt_bias.flatten())})


def test_gate_without_parameters():
    check_prefill(prefill_case("gdn softplus", [9]) | {"gate": plait.Gate(None)})


def test_dense_batch_uses_the_first_slots():
    # Without slots there is no entry for pad_slot to mark.
    check_prefill(cases.tokens("gdn", 2, 66) | {"state": cases.pool(3), "pad_slot": 0})


def test_no_pool():
    check_prefill(cases.tokens("kda", 1, 70) | {"cu_seqlens": boundaries([3, 67])})


def test_padding_touches_no_slot():
    case = prefill_case("gdn", [5, 70, 2, 1], slots=[3, -1, 0, -1])
    check_prefill(case | {"state": cases.pool(4)})


def test_slot_zero_as_padding():
    check_prefill(prefill_case("gdn", [5, 3, 2, 1], slots=[3, 0, 0, -7]) | {"pad_slot": 0})


def test_computed_padding_runs_from_zero():
    case = with_outputs(prefill_case("gdn", [70, 5], slots=[-1, 0]), [1, 0])
    check_prefill(case | {"compute_padding": True})


@pytest.mark.parametrize("rule", FINAL)
def test_new_request_ignores_a_slot_of_nan(rule):
    case = prefill_case(rule, [70, 5], slots=[0, 2], has_state=[False, True])
    case["state"][[0, 1, 3]] = NAN
    check_prefill(case)
    assert case["state"][0].isfinite().all()


@pytest.mark.parametrize("lengths", [[5, 0], [0, 0, 5], [0], []], ids=str)
def test_empty_requests_keep_their_state(lengths):
    check_prefill(prefill_case("gdn", lengths, has_state=[length > 0 for length in lengths]))


@pytest.mark.parametrize("axes", [(0, 5), (2, 0)], ids=str)
def test_empty_dense_batch(axes):
    check_prefill(cases.tokens("gdn", *axes) | {"state": cases.pool(2)})


def test_empty_request_may_name_any_slot():
    check_prefill(prefill_case("gdn", [5, 0, 0], slots=[1, 1, 99]))


@pytest.mark.parametrize(("lengths", "spare"), [([5], 3), ([64], 200), ([], 3)], ids=str)
def test_rows_of_no_request_output_zeros(lengths, spare):
    case = prefill_case("kda", lengths, spare=spare)
    for name in ("q", "k", "v", "g", "beta"):
        case[name][-spare:] = NAN
    out = torch.full_like(case["v"], NAN)
    check(plait.delta_prefill, case, lambda **case: plait.delta_prefill(**case, out=out))


@pytest.mark.parametrize("rule", FINAL)
def test_nan_stays_in_its_own_request(rule):
    case = prefill_case(rule, [5, 9, 7], slots=[0, 1, 2])
    expected = cases.cloned(case)
    want = reference.delta_prefill(**expected)
    for name in ("q", "k", "v", "g", "beta"):
        case[name][5:14] = NAN
    out = plait.delta_prefill(**case)
    for rows, slot in ((slice(0, 5), 0), (slice(14, 21), 2)):
        assert_close(out[rows], want[rows])
        assert_close(case["state"][slot], expected["state"][slot], 1e-2)


def test_pool_that_is_only_read_may_be_shared():
    case = prefill_case("gdn", [70, 5], slots=[1, 1]) | {"update_state": False}
    check_prefill(case)
    check_prefill(case | {"state": case["state"][:1].expand(2, -1, -1, -1)})


@pytest.mark.parametrize("rule", FINAL)
def test_out_may_be_v(rule):
    case = prefill_case(rule, [130, 4, 9], slots=[0, -1, 1], spare=2)
    want = reference.delta_prefill(**cases.cloned(case))
    assert plait.delta_prefill(**case, out=case["v"]) is case["v"]
    assert_close(case["v"], want)


@pytest.mark.parametrize("rule", ["gdn", "kda bounded"])
def test_chunk_states_and_snapshots(rule):
    # A middle chunk; an empty request's own state; padding, unchecked; the very end; none; a fresh request's zeros.
    lengths, snapshots = [130, 0, 65, 64, 3, 2], [1, 0, 9, 1, -1, 0]
    case = prefill_case(rule, lengths, slots=[5, 4, -1, 2, 1, 0], has_state=[True] * 5 + [False])
    check_prefill(with_outputs(case, snapshots))


def test_exactly_enough_chunk_states():
    check_prefill(with_outputs(prefill_case("gdn", [64, 65]), [-1, -1], rows=3))


def test_snapshot_without_any_token():
    check_prefill(with_outputs(prefill_case("gdn", [0]), [0]))


def test_chunk_states_of_a_dense_batch():
    state = cases.pool(2)
    check_prefill(cases.tokens("gdn", 2, 66) | {"state": state, "chunk_states": cases.nans(4, *state.shape[1:])})


@pytest.mark.parametrize("rule", FINAL)
def test_prompt_in_four_pieces(rule):
    whole = prefill_case(rule, [150])
    expected = cases.cloned(whole)
    outs = []
    for start, end in ((0, 64), (64, 65), (65, 100), (100, 150)):
        piece = {name: whole[name][start:end] for name in ("q", "k", "v", "g", "beta")}
        outs.append(plait.delta_prefill(**whole | piece | {"cu_seqlens": boundaries([end - start])}))
    assert_close(torch.cat(outs), reference.delta_prefill(**expected))
    assert_close(whole["state"][1], expected["state"][1], 1e-2)


@pytest.mark.parametrize("key_first", [False, True])
def test_prefill_then_decode_in_either_state_layout(key_first, backend):
    heads = cases.SQUARE if backend == "hopper" else WIDE
    state = randn(2, 2, heads.key_dim, 128, dtype=torch.float32).mT if key_first else cases.pool(2, heads)
    shared = {"state": state, "slots": ints([1])}
    check_prefill(prefill_case("gdn", [65], heads=heads) | shared)
    # Hopper's decode leaves a transposed pool to `triton`.
    with plait.use_backend("triton" if key_first and backend == "hopper" else backend):
        check(plait.delta_decode, cases.decode_case("gdn softplus", 1, heads=heads) | shared)


@pytest.mark.parametrize("rule", ["gdn", "kda bounded"])
@settings(max_examples=6)
@given(batch=cases.batches(strategies.sampled_from([0, 1, 2, 15, 17, 31, 33, 63, 64, 65, 128, 129])))
def test_random_batches(rule, batch):
    lengths, options = batch
    check_prefill(with_outputs(prefill_case(rule, lengths, **options), [length // 64 for length in lengths]))
