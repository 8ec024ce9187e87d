"""A bad index that reaches a kernel makes its request's output NaN, and harms nothing else."""

import pytest
import torch

import plait
from plait import reference
from tests.delta import cases
from tests.delta.cases import check_poisoned, conv_case, decode_case, fused, prefill_case, with_outputs, with_ring
from tests.delta.draft_cases import commit_case, for_op, pack, verify_case, with_snapshots
from tests.support import ints

pytestmark = pytest.mark.usefixtures("unchecked_kernels")

RULES = pytest.mark.parametrize("rule", ["gdn", "kda bounded"])
# The pools below have five slots. The last value would be slot 1 if it were cut to 32 bits.
BAD_SLOTS = pytest.mark.parametrize(("slot", "dtype"), [(5, torch.int32), (2**32 + 1, torch.int64)])
GLUON = pytest.mark.gluon_too(kernels=["hopper"], op=[plait.delta_commit, plait.replay_flush])
BAD_CURSORS = pytest.mark.parametrize("cursor", [-1, 4, 2**31 - 1, 2**32 + 1])


@pytest.mark.gluon_too
@RULES
@BAD_SLOTS
def test_prefill_slot(rule, slot, dtype):
    case = prefill_case(rule, [5, 70, 9]) | {"slots": ints([0, slot, 2], dtype)}
    check_poisoned(plait.delta_prefill, case, 1, slice(5, 75))


@pytest.mark.gluon_too
@RULES
@pytest.mark.parametrize("end", [76, 2**31 - 1])
def test_prefill_boundary(rule, end):
    case = prefill_case(rule, [5, 70]) | {"cu_seqlens": ints([0, 5, end])}
    check_poisoned(plait.delta_prefill, case, 1, slice(5, 75))


@pytest.mark.gluon_too
@RULES
@pytest.mark.parametrize("chunk", [2, 2**26])  # 64 times the second is 0 in 32 bits
def test_snapshot_chunk(rule, chunk):
    case = with_outputs(prefill_case(rule, [5, 70, 65]), [0, chunk, 1])
    check_poisoned(plait.delta_prefill, case, 1, slice(5, 75))


@pytest.mark.gluon_too
@RULES
def test_too_few_chunk_states(rule):
    case = with_outputs(prefill_case(rule, [5, 70]), [-1, -1], rows=2)
    check_poisoned(plait.delta_prefill, case, 1, slice(5, 75))


@pytest.mark.gluon_too
@BAD_SLOTS
def test_decode_slot(slot, dtype):
    case = decode_case("kda bounded", 3) | {"slots": ints([0, slot, 2], dtype)}
    check_poisoned(plait.delta_decode, case, 1, slice(1, 2))
    check_poisoned(plait.delta_decode, with_ring(case, 4, [1, 2, 3], per_request=True), 1, slice(1, 2))
    check_poisoned(plait.delta_decode, with_ring(fused(case), 4, [1, 2, 3]), 1, slice(1, 2))


def with_bad_cursor(case, cursor):
    """That of request 1, whose slot is 2."""
    ring = case["ring"]
    cursors = ring.cursor.long() if cursor >= 2**31 else ring.cursor
    cursors[1 if ring.per_request else 2] = cursor
    for records in ring[:3]:
        records[2] = -0.1  # the request's NaN must not merely come from its ring
    return case | {"ring": ring._replace(cursor=cursors)}


@pytest.mark.gluon_too
@pytest.mark.parametrize("flush", [0, 1])
@BAD_CURSORS
def test_ring_cursor(cursor, flush):
    case = decode_case("kda bounded", 3)
    for each, per_request in ((case, True), (fused(case), False)):
        ringed = with_ring(each, 4, [1, 0, 3], flush=[0, flush, 0], per_request=per_request)
        check_poisoned(plait.delta_decode, with_bad_cursor(ringed, cursor), 1, slice(1, 2))


def speculation():
    return with_ring(fused(verify_case("kda bounded")), 4, [0, 2, 3])


def check_poisoned_verify(case, request, rows):
    paths = []

    def output_of(ops):
        def run(**case):
            out, drafts = ops.delta_verify(**case)
            paths.append(drafts.paths.tolist())
            return out

        return run

    check_poisoned(output_of(plait), case, request, rows, output_of(reference))
    assert paths[0] == paths[1]


@GLUON
@BAD_SLOTS
def test_verify_slot(slot, dtype):
    check_poisoned_verify(with_snapshots(speculation()) | {"slots": ints([3, slot, 1], dtype)}, 1, slice(1, 2))


@GLUON
@BAD_CURSORS
def test_verify_cursor(cursor):
    check_poisoned_verify(with_bad_cursor(speculation(), cursor), 1, slice(1, 2))


@GLUON
@pytest.mark.parametrize(("draft", "parent"), [(1, -2), (2, 2), (2, 4), (4, 32), (4, 2**31 - 1), (4, 2**32 + 1)])
def test_verify_parent(draft, parent):
    case = speculation()
    case["parents"] = case["parents"].long() if parent >= 2**31 else case["parents"]
    case["parents"][1, draft] = parent
    check_poisoned_verify(case, 1, slice(1, 2))


@pytest.mark.parametrize("length", [6, 17, 40])
def test_verify_of_more_drafts_than_there_is_room_for(length):
    case = pack(speculation(), [2, 5, 3], spare=length - 3)
    cases.map_named(lambda name, x: x.nan_to_num_() if name in ("q", "k", "v", "g", "beta", "norm.z") else x, case)
    check_poisoned_verify(case | {"cu_seqlens": ints([0, 2, 2 + length, 5 + length])}, 1, slice(2, 2 + length))


@pytest.mark.parametrize("end", [11, 2**31 - 1])
def test_verify_boundary(end):
    check_poisoned_verify(pack(speculation(), [2, 5, 3]) | {"cu_seqlens": ints([0, 2, 7, end])}, 2, slice(7, 10))


def check_acts_as(op, case, harmless):
    """The bad call must have the effects that it has with the `harmless` arguments."""
    case = cases.guarded(for_op(op, case))
    before, expected = cases.cloned(case), cases.cloned(case)
    getattr(reference, op.__name__)(**expected | harmless)
    op(**case)
    cases.assert_same_effects(case, expected, before, 1e-2)
    cases.assert_guards_intact(case)


@GLUON
@BAD_SLOTS
@pytest.mark.parametrize("op", [plait.delta_commit, plait.replay_flush, plait.replay_advance, plait.replay_reset])
def test_slot_of_an_op_without_outputs(op, slot, dtype):
    case = commit_case(speculation(), [1, 3, 4]) | {"slots": ints([3, 2, slot], dtype)}
    check_acts_as(op, case, cases.as_padding(case, 2))


@GLUON
@BAD_CURSORS
@pytest.mark.parametrize("op", [plait.delta_commit, plait.replay_flush, plait.replay_advance])
def test_cursor_of_an_op_without_outputs(op, cursor):
    case = with_bad_cursor(commit_case(speculation(), [1, 3, 4]), cursor)
    check_acts_as(op, case, cases.as_padding(case, 1))


@GLUON
@pytest.mark.parametrize("flush", [0, 1])
@pytest.mark.parametrize("last", [-2, 3, 5, 2**31 - 1, 2**32 + 1])  # the request has no draft 3
@pytest.mark.parametrize("op", [plait.delta_commit, plait.replay_advance])
def test_a_bad_last_accepts_nothing(op, last, flush):
    case = commit_case(pack(speculation(), [5, 3, 5]), [1, -1, 4])
    case["ring"].flush[1] = flush
    bad = ints([1, last, 4], torch.int64 if last >= 2**31 else torch.int32)
    check_acts_as(op, case | {"last": bad}, {"last": case["last"]})


@BAD_SLOTS
def test_conv_slot(slot, dtype):
    check_poisoned(plait.causal_conv, conv_case([5, 70, 9]) | {"slots": ints([0, slot, 2], dtype)}, 1, slice(5, 75))


@pytest.mark.parametrize("end", [76, 2**31 - 1])
def test_conv_boundary(end):
    check_poisoned(plait.causal_conv, conv_case([5, 70]) | {"cu_seqlens": ints([0, 5, end])}, 1, slice(5, 75))
