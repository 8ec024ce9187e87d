"""The upkeep of a ReplaySSM ring: replay_advance, replay_flush and replay_reset."""

import math

import pytest
import torch

import plait
from plait import reference
from tests.delta import cases
from tests.delta.cases import FINAL, NAN, decode_case, with_ring
from tests.delta.draft_cases import check_effects, commit_case, verify_case
from tests.support import assert_close, ints

pytestmark = pytest.mark.usefixtures("backend")

GLUON = pytest.mark.gluon_too(backend=["hopper"], op=[plait.replay_flush])
MODES = pytest.mark.parametrize("per_request", [False, True], ids=["by slot", "by request"])
UPKEEP = pytest.mark.parametrize("op", [plait.replay_advance, plait.replay_flush, plait.replay_reset])


def cursors_after(op, case):
    check_effects(op, case)
    ring = case["ring"]
    return (ring.cursor if ring.per_request else ring.cursor[case["slots"]]).tolist()


@MODES
def test_advance_past_a_decode(per_request):
    case = with_ring(decode_case("gdn", 4), 4, [0, 2, 3, 1], flush=[0, 0, 0, 1], per_request=per_request)
    assert cursors_after(plait.replay_advance, case) == [1, 3, 0, 0]
    assert cursors_after(plait.replay_advance, case | {"ring": case["ring"]._replace(flush=None)}) == [2, 0, 1, 1]


@MODES
@pytest.mark.parametrize(
    ("last", "flush", "expected"),
    [
        ([2, 2, 3], [0, 0, 0], [3, 3, 3]),
        ([3, 4, 2], [0, 0, 0], [0, 0, 0]),
        ([-1, -1, 0], [0, 1, 1], [0, 0, 0]),
        ([0, -1, -1], [0, 0, 0], [1, 1, 2]),
    ],
    ids=["just fit", "overflow", "forced", "none accepted"],
)
def test_advance_past_a_commit_by_the_length_of_the_path(last, flush, expected, per_request):
    case = with_ring(verify_case("gdn"), 4, [0, 1, 2], flush, per_request)
    assert cursors_after(plait.replay_advance, commit_case(case, last)) == expected


def test_advance_past_sixteen_drafts():
    case = with_ring(verify_case("gdn", [list(range(-1, 15))] * 2), 35, [18, 19])
    assert cursors_after(plait.replay_advance, commit_case(case, [15, 15])) == [34, 0]


@pytest.mark.parametrize("op", [plait.replay_advance, plait.replay_reset])
def test_a_large_batch_in_int64(op):
    slots, empty = torch.randperm(2100)[:2050].tolist(), cases.nans(2100, 1, 4, 1)
    ring = plait.ReplayRing(empty, empty, empty[..., 0], ints([slot % 4 for slot in range(2100)], torch.int64))
    check_effects(op, {"ring": ring, "slots": ints(slots, torch.int64)})


@GLUON
@MODES
@pytest.mark.parametrize("rule", FINAL)
def test_flush_writes_the_pool_and_nothing_else(rule, per_request):
    case = with_ring(decode_case(rule, 4), 4, [0, 1, 2, 3], per_request=per_request)
    assert cursors_after(plait.replay_flush, case) == [0, 1, 2, 3]


@pytest.mark.parametrize(("heads", "records"), [(cases.SQUARE, 16), (cases.GROUPED, 35), (cases.SMALL, 1)], ids=str)
@pytest.mark.parametrize("rule", FINAL)
def test_flush_of_other_sizes(rule, heads, records):
    check_effects(
        plait.replay_flush, with_ring(decode_case(rule, 2, heads=heads), records, [records // 2, records - 1])
    )


@GLUON
def test_flush_into_a_bf16_pool():
    case = decode_case("kda", 3)
    check_effects(plait.replay_flush, with_ring(case | {"state": case["state"].bfloat16()}, 4, [0, 2, 3]))


@GLUON
@pytest.mark.parametrize("rule", FINAL)
def test_flush_of_records_with_strong_decay(rule):
    case = with_ring(decode_case(rule, 3), 4, [3, 2, 3])
    for slot, record, g in ((3, 1, -math.inf), (2, 0, -1e4), (1, 2, -5)):
        case["ring"].g[slot, :, record] = g
    check_effects(plait.replay_flush, case)


@MODES
def test_reset_takes_any_cursor_and_repeated_slots(per_request):
    case = with_ring(decode_case("gdn", 4, slots=[1, 3, 3, 0]), 4, [2, 99, 99, -4], per_request=per_request)
    assert cursors_after(plait.replay_reset, case) == [0, 0, 0, 0]


@pytest.mark.parametrize("op", [plait.replay_flush, plait.replay_reset])
def test_chosen_slots_need_not_be_the_batch_of_the_flush_flags(op):
    check_effects(op, with_ring(decode_case("gdn", 3), 4, [1, 2, 3], flush=[0, 1, 0]) | {"slots": ints([1, 3])})


@GLUON
@MODES
@pytest.mark.parametrize(("slots", "pad_slot"), [([3, -1, 0, -1], -1), ([3, 0, 1, 0], 0)], ids=str)
@UPKEEP
def test_padding_touches_nothing(op, slots, pad_slot, per_request):
    case = decode_case("kda", 4, slots=slots) | {"pad_slot": pad_slot}
    check_effects(op, with_ring(case, 4, [1, 99, 2, 2], per_request=per_request))


@UPKEEP
def test_no_requests(op):
    check_effects(op, with_ring(decode_case("gdn", 0), 4, []))


@pytest.mark.gluon_too
@pytest.mark.parametrize("rule", ["gdn softplus", "kda bounded"])
def test_a_slot_is_copied_in_the_middle_of_a_ring_that_two_layers_share(rule):
    source, copy = ints([1]), ints([0])
    layers = [with_ring(decode_case(rule, 1, dtype=torch.float32), 4, [0]) for _ in range(2)]
    cursor, plain_states = layers[0]["ring"].cursor, [layer["state"][1:2].double() for layer in layers]
    for layer in layers:
        layer["ring"] = layer["ring"]._replace(cursor=cursor)

    def decode(slot):
        for layer, state in zip(layers, plain_states, strict=True):
            token = cases.tokens(rule, 1, dtype=torch.float32)
            assert_close(
                plait.delta_decode(**layer | token | {"slots": slot}), reference.delta_decode(**token, state=state)
            )
        plait.replay_advance(layers[0]["ring"], slot)

    for _ in range(6):
        decode(source)
    assert cursor[1] == 2
    for layer in layers:
        plait.replay_flush(layer["state"], layer["ring"], source)
        layer["state"][0] = layer["state"][1]
        layer["state"][1] = NAN
    plait.replay_reset(layers[0]["ring"], ints([0, 1]))
    for _ in range(5):
        decode(copy)
