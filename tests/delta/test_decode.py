"""delta_decode, straight on the pool and through a ReplaySSM ring."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings, strategies

import plait
from plait import reference
from tests.delta import cases
from tests.delta.cases import FINAL, MODEL_SIZES, NAN, RAW, check, decode_case, with_ring
from tests.support import TOLERANCE, assert_close, ints

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.gluon_too(heads=[cases.SQUARE])]


def check_decode(case):
    return check(plait.delta_decode, case)


def check_plain_and_replayed(case):
    """Of the three requests, one starts a ring, one adds to it and one fills it."""
    check_decode(case)
    check_decode(with_ring(case, 4, [0, 2, 3]))


@pytest.mark.parametrize("rule", FINAL + RAW)
def test_every_rule(rule):
    check_plain_and_replayed(decode_case(rule, 3))


@pytest.mark.parametrize("heads", [*MODEL_SIZES, cases.GROUPED], ids=cases.size_id)
@pytest.mark.parametrize("rule", ["gdn softplus", "kda bounded"])
def test_model_sizes(rule, heads):
    check_plain_and_replayed(decode_case(rule, 3, heads=heads))


@pytest.mark.parametrize(("rule", "dtype"), [("kda softplus", torch.float32), ("gdn", torch.float16)])
def test_other_dtypes(rule, dtype):
    check_plain_and_replayed(decode_case(rule, 3, dtype=dtype))


def test_bf16_pool_and_int64_indices():
    case = decode_case("kda bounded", 3)
    case |= {"state": case["state"].bfloat16(), "slots": case["slots"].long()}
    check_decode(case)
    case = with_ring(case, 4, [0, 2, 1], flush=[0, 0, 1])
    ring = case["ring"]
    check_decode(case | {"ring": ring._replace(cursor=ring.cursor.long(), flush=ring.flush.bool())})


@pytest.mark.no_gluon
@pytest.mark.parametrize("processors", [1, 8, 1000], ids=["crowded", "busy", "idle"])
@pytest.mark.parametrize("value_dim", [44, 56])  # the last program has part of a tile, or fewer tiles
def test_every_choice_of_tiles(processors, value_dim, monkeypatch):
    monkeypatch.setattr("plait.delta.portable.decode.describe", lambda device: SimpleNamespace(processors=processors))
    case = decode_case("kda bounded", 4, slots=[2, -1, 0, 3], heads=cases.Heads(1, 2, 128, value_dim))
    case["state"] = case["state"].bfloat16()
    check_decode(case)
    check_decode(with_ring(case, 4, [0, 1, 2, 3]))


@pytest.mark.parametrize(("rule", "records"), [("gdn softplus", 32), ("kda bounded", 32), ("kda bounded", 11)])
def test_longer_rings(rule, records):
    check_decode(with_ring(decode_case(rule, 4), records, [1, records // 2 + 1, records - 2, records - 1]))


@pytest.mark.no_gluon
@pytest.mark.parametrize("rule", ["gdn", "kda bounded"])
def test_a_ring_too_long_for_one_warp(rule):
    check_decode(with_ring(decode_case(rule, 3, heads=cases.Heads(1, 2, 128, 12)), 50, [0, 30, 49]))


@pytest.mark.parametrize("per_request", [False, True])
def test_cursors_go_by_slot_or_by_request(per_request):
    # With as many slots as requests, a cursor taken the other way is in range, and wrong.
    case = decode_case("kda bounded", 3, slots=[2, 0, 1]) | {"state": cases.pool(3)}
    check_decode(with_ring(case, 4, [1, 2, 3], flush=[1, 0, 0], per_request=per_request))


@pytest.mark.parametrize(
    ("pool_dtype", "ring_dtype"), [(torch.float32, torch.bfloat16), (torch.float16, torch.float32)], ids=str
)
def test_a_ring_in_another_dtype_than_the_pool(pool_dtype, ring_dtype):
    case = with_ring(decode_case("kda bounded", 3), 4, [0, 2, 3])
    d, k = (x.to(ring_dtype) for x in case["ring"][:2])
    check_decode(cases.replaced(case, {"state": case["state"].to(pool_dtype), "ring.d": d, "ring.k": k}))


def test_beta_up_to_two():
    check_plain_and_replayed(decode_case("gdn softplus", 3) | {"beta_gate": "double_sigmoid"})


def test_unnormalised_q_and_k_are_used_as_they_come():
    check_plain_and_replayed(decode_case("gdn", 3) | {"normalize_qk": False, "scale": 0.7})


def test_no_slots_and_no_flush_flags():
    case = with_ring(decode_case("gdn", 3, slots=[0, 1, 2]), 4, [0, 2, 3])
    check_decode(case | {"slots": None, "ring": None})
    check_decode(case | {"slots": None, "ring": case["ring"]._replace(flush=None)})


@pytest.mark.parametrize(("slots", "pad_slot"), [([3, -1, 0, -1], -1), ([3, 0, 1, 0], 0)], ids=str)
def test_padding_touches_no_slot(slots, pad_slot):
    case = decode_case("kda bounded", 4, slots=slots) | {"state": cases.pool(4), "pad_slot": pad_slot}
    case["state"][2] = NAN
    for name in ("q", "k", "v", "g", "beta"):
        case[name][1] = NAN
    check_decode(case)
    for per_request in (False, True):
        check_decode(with_ring(case, 4, [1, 99, 3, -5], flush=[0, 1, 0, 1], per_request=per_request))


def test_no_requests():
    case = decode_case("gdn", 0)
    check_decode(case)
    check_decode(with_ring(case, 4, []))


@pytest.mark.parametrize("replay", [False, True])
def test_out_may_be_v(replay):
    case = decode_case("kda bounded", 3, slots=[0, -1, 1])
    case = with_ring(case, 4, [1, 0, 3]) if replay else case
    want = reference.delta_decode(**cases.cloned(case))
    assert plait.delta_decode(**case, out=case["v"]) is case["v"]
    assert_close(case["v"], want)


@pytest.mark.parametrize(
    ("rule", "records", "dtype", "pool_dtype"),
    [
        ("gdn softplus", 1, torch.bfloat16, torch.float32),
        ("gdn softplus", 4, torch.bfloat16, torch.float32),
        ("gdn softplus", 16, torch.bfloat16, torch.float32),
        ("kda bounded", 1, torch.bfloat16, torch.float32),
        ("kda bounded", 4, torch.bfloat16, torch.bfloat16),
        ("kda bounded", 16, torch.bfloat16, torch.float32),
        ("kda softplus", 4, torch.float32, torch.float32),
    ],
)
def test_ring_cycles_follow_the_plain_recurrence(rule, records, dtype, pool_dtype):
    steps = records + 4
    case = decode_case(rule, 2, dtype=dtype)
    case = with_ring(case | {"state": case["state"].to(pool_dtype)}, records, [0, 0])
    ring, plain = case["ring"], {"state": case["state"].double(), "ring": None}
    for step in range(steps):
        token = {name: x for name, x in cases.tokens(rule, 2, dtype=dtype).items() if name != "gate"}
        # Request 1 is put out of step with request 0, and both end with their states in the pool.
        ring.flush.copy_(ints([step == steps - 1, step in (1, steps - 1)]))
        assert_close(plait.delta_decode(**case | token), reference.delta_decode(**case | token | plain))
        plait.replay_advance(ring, case["slots"])
    assert_close(case["state"][1:3], plain["state"][1:3], TOLERANCE[dtype])


@pytest.mark.parametrize("rule", ["gdn softplus", "kda bounded"])
@settings(max_examples=6)
@given(batch=cases.batches(strategies.integers(0, 15)))
def test_random_batches(rule, batch):
    cursors, options = batch
    case = decode_case(rule, len(cursors), slots=options["slots"])
    check_decode(case)
    check_decode(with_ring(case, 16, cursors, flush=options["has_state"]))
