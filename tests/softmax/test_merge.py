"""Merging partial results."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import reference
from tests.layouts import LAYOUTS, relaid
from tests.softmax.cases import DIM, HEADS, assert_matches, dense, run
from tests.support import assert_close, randn

pytestmark = pytest.mark.usefixtures("backend")


def parts(count, tokens=5, dim=DIM, dtype=torch.bfloat16):
    return randn(count, tokens, HEADS, dim, dtype=dtype), randn(count, HEADS, tokens, dtype=torch.float32) * 3


def test_shards_merge_into_the_whole():
    case = dense(2, 5, 50)
    cuts = (slice(0, 20), slice(20, 20), slice(20, 50))
    shards = [run(case | {"k": case["k"][:, keys], "v": case["v"][:, keys]}) for keys in cuts]
    assert_matches(plait.merge_attention(*zip(*shards, strict=True)), run(case, reference))


@pytest.mark.parametrize(("dim", "dtype"), [(40, torch.float16), (256, torch.float32)])
def test_head_sizes_and_dtypes(dim, dtype):
    outs, lses = parts(3, dim=dim, dtype=dtype)
    result = plait.merge_attention(outs, lses)
    assert result[0].dtype == dtype
    assert_matches(result, reference.merge_attention(outs, lses))


@pytest.mark.parametrize("empty", [-math.inf, math.inf])
@pytest.mark.parametrize("index", [0, 1])
def test_an_empty_part_changes_nothing(empty, index):
    outs, lses = parts(2)
    outs[index], lses[index] = math.nan, empty
    out, lse = plait.merge_attention(outs, lses)
    assert torch.equal(out, outs[1 - index])
    assert_close(lse, lses[1 - index], 1e-6)


def test_empty_parts_merge_into_an_empty_part():
    outs, lses = parts(2)
    outs[0], lses[0], lses[1] = math.nan, -math.inf, math.inf
    out, lse = plait.merge_attention(outs, lses)
    assert not out.any()
    assert (lse == -math.inf).all()


def test_a_nan_lse_is_not_taken_for_empty():
    outs, lses = parts(2)
    lses[1, :, 0] = math.nan
    out, _ = plait.merge_attention(outs, lses)
    assert out[0].isnan().all()
    assert_close(out[1:], reference.merge_attention(outs, lses)[0][1:])


@pytest.mark.parametrize("shift", [-500, 500])
def test_lses_beyond_the_range_of_exp(shift):
    outs, lses = parts(2)
    assert_matches(plait.merge_attention(outs, lses + shift), reference.merge_attention(outs, lses + shift))


def test_accumulates_into_an_fp32_part_and_rounds_once():
    outs, lses = parts(2)
    total = outs[0].float()
    result = plait.merge_attention([total, outs[1]], list(lses), out=total)
    assert result[0] is total
    assert_matches(result, reference.merge_attention(outs, lses))
    rounded, _ = plait.merge_attention(outs.float(), lses, out=torch.empty_like(outs[0]))
    assert_close(rounded, total)


def test_no_tokens():
    out, lse = plait.merge_attention(*parts(2, tokens=0))
    assert (out.shape, lse.shape) == ((0, HEADS, DIM), (HEADS, 0))


@given(count=st.integers(1, 5), tokens=st.integers(1, 6), layout=st.sampled_from(LAYOUTS))
def test_random_shapes_and_strides(count, tokens, layout):
    outs, lses = (relaid(x, layout) for x in parts(count, tokens))
    result = plait.merge_attention(outs, lses, out=relaid(torch.full_like(outs[0], math.nan), layout))
    assert_matches(result, reference.merge_attention(outs, lses))
