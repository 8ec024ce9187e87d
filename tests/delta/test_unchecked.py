"""A bad index that reaches a kernel makes its request's output NaN, and harms nothing else."""

import pytest
import torch

import plait
from tests.delta.cases import check_poisoned, conv_case, decode_case, prefill_case, with_outputs, with_ring
from tests.support import ints

pytestmark = pytest.mark.usefixtures("unchecked_kernels")

RULES = pytest.mark.parametrize("rule", ["gdn", "kda bounded"])
# The pools below have five slots. The last value would be slot 1 if it were cut to 32 bits.
BAD_SLOTS = pytest.mark.parametrize(("slot", "dtype"), [(5, torch.int32), (2**32 + 1, torch.int64)])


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


@BAD_SLOTS
def test_decode_slot(slot, dtype):
    case = decode_case("kda bounded", 3) | {"slots": ints([0, slot, 2], dtype)}
    check_poisoned(plait.delta_decode, case, 1, slice(1, 2))
    check_poisoned(plait.delta_decode, with_ring(case, 4, [1, 2, 3]), 1, slice(1, 2))


@pytest.mark.parametrize("flush", [0, 1])
@pytest.mark.parametrize("cursor", [-1, 4, 2**31 - 1])
def test_ring_cursor(cursor, flush):
    case = with_ring(decode_case("kda bounded", 3), 4, [1, cursor, 3], flush=[0, flush, 0])
    for records in case["ring"][:3]:
        records[2] = -0.1  # the request's NaN must not merely come from its ring
    check_poisoned(plait.delta_decode, case, 1, slice(1, 2))


@BAD_SLOTS
def test_conv_slot(slot, dtype):
    check_poisoned(plait.causal_conv, conv_case([5, 70, 9]) | {"slots": ints([0, slot, 2], dtype)}, 1, slice(5, 75))


@pytest.mark.parametrize("end", [76, 2**31 - 1])
def test_conv_boundary(end):
    check_poisoned(plait.causal_conv, conv_case([5, 70]) | {"cu_seqlens": ints([0, 5, end])}, 1, slice(5, 75))
