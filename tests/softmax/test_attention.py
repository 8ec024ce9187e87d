"""Attention over dense and packed keys."""

import math
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import reference
from plait.softmax import eager
from plait.softmax.options import SignedWindow
from tests.layouts import MIXED_LAYOUTS, relaid
from tests.softmax.cases import DIM, HEADS, assert_matches, check, dense, every_option, packed, run
from tests.support import assert_close, boundaries, ints, randn

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize(("dim", "value_dim"), [(40, 40), (64, 64), (128, 128), (256, 256), (192, 128)])
def test_head_sizes(dim, value_dim):
    check(packed([67, 1], [131, 30], dim=dim, value_dim=value_dim) | every_option())


@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (6, 2), (6, 1), (8, 1)])
def test_grouped_heads(heads, kv_heads):
    check(packed([45, 2], [45, 30], heads, kv_heads) | every_option(heads))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_dtypes(dtype):
    check(packed([67, 1], [131, 30], dtype=dtype) | every_option() | {"sinks": randn(HEADS, dtype=dtype)})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"causal": True, "scale": -0.3},
        {"causal": True, "scale": 0},
        {"causal": True, "window": (20, 9)},
        {"window": (20, 9)},
        {"window": (0, 0)},
        {"window": (None, 9)},
        {"window": (20, None)},
        {"window": (sys.maxsize, 2**31 - 1)},
        {"window": SignedWindow(20, -3)},
        {"window": SignedWindow(-3, 20)},
        {"window": SignedWindow(-3, 0)},
        {"chunk": 24},
        {"chunk": 24, "causal": True, "window": (20, None)},
    ],
    ids=str,
)
def test_masks(options):
    check(packed([70, 33], [150, 10]) | options)  # the second request has more queries than keys


def test_lengths_around_a_tile_edge():
    check(packed([127, 128, 129], [127, 128, 129]) | {"causal": True})


def test_window_that_skips_whole_tiles():
    check(packed([260], [400]) | every_option(left=150))


def test_dense_batch_without_lse():
    case = dense(2, 70, 90)
    assert_close(plait.attention(**case, causal=True), reference.attention(**case, causal=True))


def test_dense_queries_on_packed_keys():
    check(packed([5, 5], [40, 3]) | {"q": randn(2, 5, HEADS, DIM), "cu_seqlens_q": None})


def test_packed_queries_on_dense_keys():
    check(dense(2, 1, 40) | {"q": randn(10, HEADS, DIM), "cu_seqlens_q": boundaries([7, 3])})


@pytest.mark.parametrize("dirt", [math.nan, math.inf])
def test_unused_rows_may_hold_anything(dirt):
    case = dense(2, 9, 128) | {"seqused_q": ints([9, 4]), "seqused_k": ints([32, 48]), "first_key": ints([0, 5])}
    results = []
    for fill in (0, dirt):
        case["q"][1, 4:] = fill
        for x in (case["k"], case["v"]):
            x[0, 32:] = x[1, 48:] = x[1, :5] = fill
        results.append(check(case | {"causal": True, "chunk": 24}))
    assert all(map(torch.equal, *results))


def test_packed_requests_use_part_of_their_rows():
    used = {"seqused_q": ints([3, 0, 9]), "seqused_k": ints([25, 7, 11]), "first_key": ints([4, 0, 11])}
    check(packed([8, 2, 9], [30, 7, 20]) | used | every_option())


def test_a_neighbours_nan_stays_there():
    case = packed([5, 5], [20, 20])
    case["k"][20:] = case["v"][20:] = math.nan
    assert_close(run(case)[0][:5], run(case, reference)[0][:5])


@pytest.mark.parametrize(
    ("q_lengths", "k_lengths"), [([5, 0], [5, 0]), ([0, 3, 2], [4, 0, 2]), ([3], [0]), ([0], [3]), ([0], [0]), ([], [])]
)
def test_empty_requests(q_lengths, k_lengths):
    check(packed(q_lengths, k_lengths))


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty_dense_axes(shape):
    check(dense(*shape))


@pytest.mark.parametrize(("bounds", "rows"), [([0, 5], 8), ([0, 5], 300), ([0], 8)])
def test_rows_of_no_request_are_zero(bounds, rows):
    case = packed([rows], [rows]) | every_option() | {"cu_seqlens_q": ints(bounds), "cu_seqlens_k": ints(bounds)}
    out, lse = check(case, out=torch.full_like(case["q"], math.nan))
    assert not out[bounds[-1] :].any()
    assert (lse[:, bounds[-1] :] == -math.inf).all()


def test_a_query_with_no_keys_gives_zero_and_its_sink():
    case, options = packed([5], [2]), every_option()
    out, lse = check(case | {"causal": True})
    assert not out[:3].any()
    assert (lse[:, :3] == -math.inf).all()
    out, lse = check(case | options)
    assert not out[:3].any()
    assert_close(lse[:, :3], options["sinks"][:, None].expand(-1, 3))


def test_extreme_sinks():
    sinks = randn(HEADS).copy_(torch.tensor([-math.inf, -200, 0, 200]))
    check(packed([5, 3], [2, 40]) | every_option() | {"sinks": sinks})


def test_scores_beyond_the_range_of_exp():
    case = packed([9], [140])
    case["q"], case["k"] = case["q"].abs() * 8, case["k"].abs() * 8
    case["q"][::2] *= -1
    check(case)


@pytest.mark.parametrize("num_splits", [1, 3, 7])  # 7 leaves splits empty
def test_forced_splits(num_splits):
    case = packed([3, 20, 2], [300, 9, 0]) | every_option(left=250)
    case["q"] = torch.cat([case["q"], randn(3, HEADS, DIM)])
    check(case, num_splits=num_splits)


def test_fp32_out():
    case = packed([9], [40])
    out = randn(9, HEADS, DIM, dtype=torch.float32)
    assert run(case, out=out)[0] is out
    assert_close(out, run(case, reference)[0], 1e-2)
    assert not torch.equal(out, out.bfloat16().float())


def test_transposed_views_of_head_size_256():
    case = {name: randn(2, 2, 37, 256).transpose(1, 2) for name in "qkv"}
    copies = {name: x.contiguous() for name, x in case.items()}
    assert_matches(check(case), run(copies))


def test_slices_of_one_projection_and_expanded_keys():
    q, k, v = randn(1, 37, HEADS + 2, DIM).split([HEADS, 1, 1], dim=2)
    check({"q": q, "k": k.expand(-1, -1, 2, -1), "v": v.expand(-1, -1, 2, -1)})


def test_strided_int64_indices_and_strided_sinks():
    used = {"seqused_q": ints([3, 9]), "seqused_k": ints([25, 11]), "first_key": ints([4, 1])}
    case = packed([8, 9], [30, 20]) | used | every_option()
    strided = {name: relaid(case[name].long(), "every other") for name in [*used, "cu_seqlens_q", "cu_seqlens_k"]}
    check(case | strided | {"sinks": relaid(case["sinks"].float(), "every other")})


@given(
    lengths=st.lists(st.tuples(st.integers(0, 70), st.integers(0, 150)), min_size=1, max_size=3),
    left=st.integers(0, 100),
    layouts=st.sampled_from(MIXED_LAYOUTS),
)
def test_random_lengths_and_strides(lengths, left, layouts):
    case = packed(*zip(*lengths, strict=True)) | every_option(left=left)
    case |= {name: relaid(case[name], layout) for name, layout in zip("qkv", layouts[:3], strict=True)}
    check(case, out=relaid(torch.full_like(case["q"], math.nan), layouts[3]))


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
@given(st.data())
def test_random_shapes_over_many_small_blocks(backend, data):
    kv_heads, group, dim, value_dim, queries, keys = (data.draw(st.integers(1, most)) for most in (3, 4, 9, 9, 20, 30))
    side = st.none() | st.integers(-4, 12)
    window, chunk = SignedWindow(data.draw(side), data.draw(side)), data.draw(st.none() | st.integers(1, 9))
    case = packed([queries, 9], [keys, 23], kv_heads * group, kv_heads, dim, value_dim, torch.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(eager, "QUERY_BLOCK", 4)
        patch.setattr(eager, "KEY_BLOCK", 3)
        check(case | {"window": window, "chunk": chunk, "sinks": randn(kv_heads * group)})
