"""Attention over a paged cache, and appending to one."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import reference
from tests.layouts import LAYOUTS, relaid, same_bits, storage
from tests.softmax.cases import DIM, HEADS, KV_HEADS, appended, cache, check, decode, every_option, paged
from tests.support import assert_close, ints, randn

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("page_size", [1, 16, 528, 784])
def test_page_sizes_at_head_size_256(page_size):
    layout = {"heads": 2, "kv_heads": 1, "dim": 256, "page_size": page_size}
    check(paged([40, 1], [page_size + 50, 2 * page_size + 1], **layout) | every_option(2))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "value_dim", "page_size"),
    [(2, 2, 192, 128, 16), (6, 2, 40, 40, 1), (6, 1, 128, 128, 784), (8, 1, 256, 256, 528)],
)
def test_decode(heads, kv_heads, dim, value_dim, page_size):
    case = decode([page_size + 70, 1, 0], heads, dim, kv_heads=kv_heads, value_dim=value_dim, page_size=page_size)
    assert_close(plait.paged_attention(**case), reference.paged_attention(**case))


@pytest.mark.parametrize("num_splits", [None, 1, 2, 9])
def test_split_decode_counts_the_sink_once(num_splits):
    check(decode([300, 5, 0]) | every_option(left=280), num_splits=num_splits)


def test_long_decode():
    check(decode([2100]) | every_option(left=2000))


def test_prefill_beside_decode():
    check(paged([1, 70, 0, 1], [90, 100, 20, 1]) | {"causal": True})


def test_used_queries_and_first_key():
    case = decode([50, 40]) | {"q": randn(2, 4, HEADS, DIM), "seqused_q": ints([4, 2]), "first_key": ints([19, 0])}
    case["page_table"][0, 0] = -1
    case["v_cache"][case["page_table"][0, 1], :3] = math.nan
    check(case | {"causal": True})


@pytest.mark.parametrize("dirt", [math.nan, math.inf])
def test_rows_past_the_length_may_hold_anything(dirt):
    case = paged([1, 3], [32, 48], page_size=128) | {"causal": True}
    results = [
        check(case | {name: case[name].nan_to_num(fill, fill) for name in ("k_cache", "v_cache")}) for fill in (0, dirt)
    ]
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("mask", [{"window": (27, 0)}, {"chunk": 85, "causal": True}], ids=str)
@pytest.mark.parametrize("num_splits", [1, 3])
def test_keys_that_no_query_sees_need_no_page(mask, num_splits):
    case = paged([3], [200])  # the first key seen is 170: row 10 of the request's page 10
    case["page_table"][0, :10] = -1
    for name in ("k_cache", "v_cache"):
        case[name][case["page_table"][0, 10], :10] = math.nan
    check(case | mask, num_splits=num_splits)


def test_a_request_with_no_queries_needs_no_pages():
    case = paged([2, 0], [20, 20])
    case["page_table"][1] = -1
    check(case | {"causal": True})


def test_requests_may_share_pages():
    case = paged([2, 2], [40, 35])
    case["page_table"][1, :2] = case["page_table"][0, :2]
    check(case | {"causal": True})


def test_empty_cache():
    case = paged([2], [0])
    nothing = {"k_cache": case["k_cache"][:0], "v_cache": case["v_cache"][:0], "page_table": case["page_table"][:, :0]}
    check(case | nothing | {"causal": True})


def with_strided_int64_indices(case):
    return case | {name: relaid(x.long(), "every other") for name, x in case.items() if x.dtype == torch.int32}


def test_strided_int64_indices():
    check(with_strided_int64_indices(paged([3, 1], [40, 70])) | {"causal": True})


@given(
    lengths=st.lists(st.tuples(st.integers(0, 20), st.integers(0, 150)), min_size=1, max_size=3),
    page_size=st.sampled_from([16, 24]),
    left=st.integers(0, 100),
    layout=st.sampled_from(LAYOUTS),
)
def test_random_lengths_and_strides(lengths, page_size, left, layout):
    case = paged(*zip(*lengths, strict=True), page_size=page_size) | every_option(left=left)
    check(case | {name: relaid(case[name], layout) for name in ("k_cache", "v_cache", "page_table")})


def check_append(case, layout="dense"):
    """The caches' whole storage, gaps included, must end as the reference leaves it. The lengths must not move."""
    names = ("k_cache", "v_cache", "cache_seqlens")
    actual, expected = (case | {name: relaid(case[name], layout) for name in names} for _ in range(2))
    plait.append_kv(**actual)
    reference.append_kv(**expected)
    for name in names:
        assert same_bits(storage(actual[name]), storage(expected[name])), name


@pytest.mark.parametrize(("page_size", "dim", "value_dim"), [(1, 40, 40), (16, 192, 128), (528, 256, 256)])
def test_append_dense(page_size, dim, value_dim):
    new = {"k": randn(2, 5, KV_HEADS, dim), "v": randn(2, 5, KV_HEADS, value_dim)}
    check_append(new | cache([0, 2 * page_size - 2], page_size, dim=dim, value_dim=value_dim, room=5))


def test_append_skips_rows_of_no_request():
    check_append(appended([8], [3]) | {"cu_seqlens": ints([0, 5])})


def test_append_nothing():
    check_append(appended([0, 0], [3, 0]))


def test_append_up_to_the_last_cell_of_the_table():
    case = appended([4], [28])
    check_append(case | {"page_table": case["page_table"][:, :2]})


def test_append_with_strided_int64_indices():
    check_append(with_strided_int64_indices(appended([3, 4], [15, 0])))


@given(
    lengths=st.lists(st.tuples(st.integers(0, 20), st.integers(0, 40)), min_size=1, max_size=3),
    layout=st.sampled_from(LAYOUTS),
)
def test_append_random_lengths_and_strides(lengths, layout):
    case = appended(*zip(*lengths, strict=True))
    check_append(case | {"k": relaid(case["k"], layout)}, layout)


def test_prefill_then_decode_equals_attention_over_all_tokens():
    q, (k, v) = randn(1, 35, HEADS, DIM), randn(2, 1, 35, KV_HEADS, DIM)
    pool, outs = cache([0], room=35), []
    for tokens in (slice(0, 20), slice(20, 33), slice(33, 34), slice(34, 35)):
        plait.append_kv(k[:, tokens], v[:, tokens], **pool)
        pool["cache_seqlens"].fill_(tokens.stop)
        outs.append(plait.paged_attention(q[:, tokens], **pool, causal=True))
    assert_close(torch.cat(outs, 1), reference.attention(q, k, v, causal=True))
