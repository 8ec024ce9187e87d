"""delta_commit: each request moves on by its accepted path, in its pool or its ring."""

import math

import pytest
import torch

import plait
from plait import reference
from tests.delta import cases
from tests.delta.cases import FINAL, NAN, RAW, uniform, with_conv, with_ring
from tests.delta.draft_cases import TREES, check_effects, commit_case, pack, verify_case, with_everything
from tests.support import assert_close, ints

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.gluon_too(backend=["hopper"], heads=[cases.SQUARE])]

RULES = pytest.mark.parametrize("rule", ["gdn softplus", "kda bounded"])


def check_commit(verify, last):
    """Returns whether each request's slot of the pool changed."""
    case = commit_case(verify, last)
    check_effects(plait.delta_commit, case)
    return (~cases.same(case["state"], verify["state"]))[case["slots"]].flatten(1).any(1).tolist()


def chains(requests, drafts):
    return [list(range(-1, drafts - 1))] * requests


@pytest.mark.parametrize(("rule", "last"), [(RAW[last % 3], last) for last in range(-1, 5)])
def test_every_draft_of_each_tree(rule, last):
    case = with_conv(verify_case(rule))
    assert check_commit(case, [last] * 3) == [last >= 0] * 3
    check_commit(with_ring(case, 4, [0, 1, 2]), [last] * 3)


@pytest.mark.parametrize("drafts", [1, 3, 16])
@RULES
def test_every_count(rule, drafts):
    check_commit(with_conv(verify_case(rule, chains(drafts + 1, drafts))), list(range(-1, drafts)))


@pytest.mark.parametrize("per_request", [False, True])
@RULES
def test_a_commit_flushes_exactly_when_it_would_fill_the_ring(rule, per_request):
    cursors, counts = [0, 0, 1, 1, 3, 3, 3], [3, 4, 2, 3, 0, 1, 5]
    case = with_ring(with_conv(verify_case(rule, chains(7, 5))), 4, cursors, per_request=per_request)
    assert check_commit(case, [count - 1 for count in counts]) == [False, True, False, True, False, True, True]


@RULES
def test_sixteen_drafts_into_and_onto_a_long_ring(rule):
    case = with_ring(verify_case(rule, chains(3, 16)), 32, [15, 16, 31])
    assert check_commit(case, [15] * 3) == [False, True, True]


def test_a_ring_of_one_always_flushes():
    assert check_commit(with_ring(verify_case("gdn softplus"), 1, [0, 0, 0]), [0, -1, 4]) == [True, False, True]


@RULES
def test_a_forced_flush_even_with_nothing_accepted(rule):
    case = with_ring(with_conv(verify_case(rule)), 4, [0, 2, 1], flush=[1, 1, 0])
    assert check_commit(case, [0, -1, 0]) == [True, True, False]


def test_absent_drafts_are_not_read():
    case = pack(with_everything(verify_case("kda bounded")), [2, 0, 4])
    check_commit(case, [1, -1, 2])


@pytest.mark.parametrize("ring", [False, True])
def test_rejected_drafts_leave_no_trace(ring):
    verify = with_conv(verify_case("kda bounded", [TREES[1]] * 3))
    case = commit_case(with_ring(verify, 4, [0, 2, 3]) if ring else verify, [4] * 3)
    d, k, g, _, x = case["drafts"]
    d[:, :, 1::2] = k[:, :, 1::2] = g[:, :, 1::2] = x[:, 1::2] = NAN
    check_effects(plait.delta_commit, case)


@pytest.mark.parametrize(("width", "history"), [(4, 6), (2, 1), (1, 0)])
def test_the_convolutions_state_shifts_by_the_path(width, history):
    check_commit(with_conv(verify_case("gdn softplus"), width, history), [4, 3, 3])


def test_a_transposed_convolution_state():
    case = with_conv(verify_case("kda bounded"))
    check_commit(cases.replaced(case, {"conv.state": case["conv"].state.mT.contiguous().mT}), [4, 2, 3])


@pytest.mark.parametrize("heads", [*cases.MODEL_SIZES, cases.Heads(2, 2, 7, 3)], ids=cases.size_id)
@RULES
def test_head_sizes(rule, heads):
    check_commit(with_ring(with_conv(verify_case(rule, TREES[1:], heads=heads)), 4, [3, 1]), [4, 2])


@RULES
def test_heads_that_share_key_heads(rule):
    case = verify_case(rule, TREES[1:], heads=cases.USUAL._replace(key_heads=2, value_heads=6))
    check_commit(with_ring(with_conv(case), 4, [3, 1]), [4, 2])


@RULES
def test_bf16_pool_and_int64_indices(rule):
    verify = verify_case(rule)
    case = commit_case(with_everything(verify | {"state": verify["state"].bfloat16()}), [1, 4, -1])
    ring = case["ring"]
    wide = {"slots": case["slots"].long(), "last": case["last"].long(), "ring.cursor": ring.cursor.long()}
    check_effects(plait.delta_commit, cases.replaced(case, wide | {"ring.flush": ring.flush.bool()}))


def test_no_slots_and_no_flush_flags():
    case = with_ring(verify_case("gdn softplus", slots=[0, 1, 2]), 4, [0, 2, 3])
    case |= {"slots": None, "ring": case["ring"]._replace(flush=None)}
    check_effects(plait.delta_commit, commit_case(case, [1, 4, 0]))


@pytest.mark.parametrize(("slots", "pad_slot"), [([3, -1, 0], -1), ([3, 0, 1], 0)], ids=str)
def test_padding_touches_no_slot(slots, pad_slot):
    case = with_conv(verify_case("kda bounded", slots=slots)) | {"pad_slot": pad_slot}
    check_commit(case, [1, 99, 4])
    check_commit(with_ring(case, 4, [1, 2, 3], flush=[0, 1, 0]), [1, 99, 4])


def test_no_requests():
    check_commit(cases.only_requests(with_everything(verify_case("kda bounded")), []), [])


@pytest.mark.parametrize("g", [0, -20, -1e4, -math.inf])
@pytest.mark.parametrize("rule", FINAL)
def test_weak_decay_beside_strong_decay(rule, g):
    case = with_ring(verify_case(rule), 4, [0, 2, 3])
    for decays in (case["g"], case["ring"].g):
        decays[(uniform(*decays.shape) < 0.3) & decays.isfinite()] = g
    check_commit(case, [4, 4, 4])


@RULES
def test_a_commit_of_its_own_verify_leaves_the_accepted_snapshot(rule):
    case = with_everything(verify_case(rule, dtype=torch.float32))
    expected, ring, slots, last = cases.cloned(case), case["ring"], case["slots"], [1, 4, 2]
    reference.delta_verify(**expected)
    _, drafts = plait.delta_verify(**case | {"snapshots": None, "conv_snapshots": None})
    plait.delta_commit(case["state"], drafts, ints(last), slots=slots, ring=ring, conv_state=case["conv"].state)
    plait.replay_advance(ring, slots, drafts=drafts, last=ints(last))
    plait.replay_flush(case["state"], ring, slots)
    assert_close(case["state"][slots], expected["snapshots"][[0, 1, 2], last])
    assert torch.equal(case["conv"].state[slots], expected["conv_snapshots"][[0, 1, 2], last])
