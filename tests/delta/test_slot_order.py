"""A large batch in a nearly full pool goes slot by slot. Here small batches count as large."""

import pytest
import torch

import plait
from plait.delta.portable import order
from tests.delta import cases
from tests.delta.cases import check, check_poisoned, decode_case, fused
from tests.support import ints

pytestmark = [pytest.mark.usefixtures("unchecked_kernels"), pytest.mark.gluon_too(kernels=["hopper"])]

KINDS = pytest.mark.parametrize(
    "vary", [dict, fused, lambda case: case | {"state": case["state"].bfloat16()}], ids=["bare", "fused", "bf16"]
)


@pytest.fixture(autouse=True)
def decisions(kernels, monkeypatch):
    """Whether each call went by slot. Every test must have one that did."""
    seen = []

    def goes_by_slot(call):
        seen.append(order.goes_by_slot(call))
        return seen[-1]

    monkeypatch.setattr(order, "_LEAST_BYTES", 0)
    monkeypatch.setattr("plait.core.op.untested_triton", lambda: None)  # or its trial calls would be seen too
    monkeypatch.setattr("plait.delta.portable.decode.goes_by_slot", goes_by_slot)
    if kernels == "hopper":
        monkeypatch.setattr("plait.delta.hopper.decode.goes_by_slot", goes_by_slot)
    yield seen
    assert any(seen)


def batch(slots, pool_size, dtype=torch.int32, heads=None):
    case = decode_case("gdn softplus", len(slots), heads=heads)
    return case | {"state": cases.pool(pool_size, heads), "slots": ints(slots, dtype)}


@KINDS
def test_gaps_and_padding(vary):
    check(plait.delta_decode, vary(batch([7, -1, 0, 2, 5, 2], 8) | {"pad_slot": 2}))


@KINDS
@pytest.mark.parametrize(("slot", "dtype"), [(4, torch.int32), (2**32 + 1, torch.int64)])
def test_a_slot_out_of_range(vary, slot, dtype):
    check_poisoned(plait.delta_decode, vary(batch([3, 0, slot], 4, dtype)), 2, slice(2, 3))


@KINDS
def test_only_the_last_request_in_a_shared_slot_is_served(vary):
    check_poisoned(plait.delta_decode, vary(batch([3, 0, 3], 4)), 0, slice(0, 1))


def test_more_requests_than_one_search_takes(kernels):
    slots = torch.randperm(280)[:270]
    slots[3:250] = -1  # which the interpreter is quick with
    heads = cases.SQUARE if kernels == "hopper" else cases.Heads(1, 1, 4, 1)
    check(plait.delta_decode, batch(slots.tolist(), 280, heads=heads))


def test_only_a_nearly_full_pool_without_a_ring_or_batch_invariance(decisions):
    for case in batch([2, 0, 1], 4), batch([2, 0, 1], 5), batch([1, 0, -1], 2):
        check(plait.delta_decode, case)
    check(plait.delta_decode, cases.with_ring(batch([2, 0, 1], 4), 4, [0, 2, 3]))
    with plait.batch_invariant():
        check(plait.delta_decode, batch([2, 0, 1], 4))
    assert decisions == [True, False, False, False, False]
