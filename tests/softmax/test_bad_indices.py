"""Bad indices that reach the kernels, as on a GPU: they spoil their own request, visibly, and no other."""

import pytest
import torch

import plait
from plait import reference
from tests.layouts import same_bits
from tests.softmax.cases import DIM, HEADS, appended, packed, paged, run
from tests.support import assert_close, ints, randn

pytestmark = pytest.mark.usefixtures("unchecked_kernels")

QUERIES, KEYS = [3, 3, 3], [20, 40, 20]
USED = {"seqused_q": QUERIES, "seqused_k": KEYS, "first_key": [0, 0, 0]}


def without_nan(case):
    """So that a NaN in the output is the kernel's verdict, and not a stray read."""
    return case | {name: case[name].nan_to_num() for name in ("k_cache", "v_cache")}


def assert_spoils(request, case, name, index, value, **native_only):
    expected = run(case, reference)[0].unflatten(0, (3, 3))
    case[name][index] = value
    out = run(case, **native_only)[0].unflatten(0, (3, 3))
    others = [other for other in range(3) if other != request]
    assert out[request].isnan().all()
    assert_close(out[others], expected[others])


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize("page", [-1, 9, 2**31 - 1])  # there are 9 pages
def test_page_out_of_range(page, num_splits):
    case = without_nan(paged(QUERIES, KEYS)) | {"causal": True}
    assert_spoils(1, case, "page_table", (1, 1), page, num_splits=num_splits)


@pytest.mark.parametrize(
    ("name", "index", "value"), [("page_table", (1, 1), 2**32 + 1), ("cache_seqlens", 1, 2**32 + 9)]
)
def test_int64_index_is_not_cut_to_32_bits(name, index, value):
    case = without_nan(paged(QUERIES, KEYS)) | {"causal": True}
    case |= {name: case[name].long() for name in ("page_table", "cache_seqlens", "cu_seqlens_q")}
    assert_spoils(1, case, name, index, value)


@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize("length", [-1, 65, 2**31 - 1])  # a row of the table holds 64 keys
def test_cache_seqlens_out_of_range(length, num_splits):
    case = without_nan(paged(QUERIES, KEYS)) | {"causal": True}
    case["page_table"].clamp_(min=0)
    assert_spoils(1, case, "cache_seqlens", 1, length, num_splits=num_splits)


@pytest.mark.parametrize(
    ("name", "value"),
    [("seqused_q", -1), ("seqused_q", 4), ("seqused_k", -1), ("seqused_k", 41), ("first_key", -1), ("first_key", 41)],
)
def test_used_rows_out_of_range(name, value):
    assert_spoils(1, packed(QUERIES, KEYS) | {name: ints(values) for name, values in USED.items()}, name, 1, value)


@pytest.mark.parametrize(("spoiled", "index", "value"), [(0, 0, -1), (2, 3, 81), (2, 3, 59)])
def test_bad_key_boundary(spoiled, index, value):
    assert_spoils(spoiled, packed(QUERIES, KEYS), "cu_seqlens_k", index, value)


@pytest.mark.parametrize("end", [10, 2**31 - 1])
def test_query_boundary_beyond_the_tokens(end):
    buffer = randn(300, HEADS, DIM)
    before = buffer.clone()
    assert_spoils(2, packed(QUERIES, KEYS), "cu_seqlens_q", 3, end, out=buffer[:9])
    assert torch.equal(buffer[9:], before[9:])


def assert_appends_only(kept, case):
    """Request 0 appends its 4 tokens, and request 1 those numbered in `kept`. The caches' neighbours stay as well."""
    memory = {name: torch.stack([case[name].nan_to_num()] * 3) for name in ("k_cache", "v_cache")}
    expected = {name: x.clone() for name, x in memory.items()}
    for request, token in [(0, token) for token in range(4)] + [(1, token) for token in kept]:
        k, v = (case[name][None, None, 4 * request + token] for name in "kv")
        table, lengths = case["page_table"][None, request], case["cache_seqlens"][None, request] + token
        reference.append_kv(k, v, expected["k_cache"][1], expected["v_cache"][1], table, lengths)
    plait.append_kv(**case | {name: x[1] for name, x in memory.items()})
    assert all(same_bits(memory[name], expected[name]) for name in memory)


@pytest.mark.parametrize("page", [-1, 5, 2**31 - 1])  # there are 5 pages
def test_append_skips_a_page_out_of_range(page):
    case = appended([4, 4], [0, 14])
    case["page_table"][1, 1] = page
    assert_appends_only([0, 1], case)


@pytest.mark.parametrize(("length", "kept"), [(30, [0, 1]), (32, []), (-4, []), (2**31 - 2, [])])
def test_append_skips_a_position_out_of_range(length, kept):
    case = appended([4, 4], [14, 14])
    case["page_table"] = case["page_table"].clamp(min=0)[:, :2]  # a good page lies just past each row
    case["cache_seqlens"][1] = length
    assert_appends_only(kept, case)
