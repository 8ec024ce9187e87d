"""Attention residuals against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import reference
from plait.residual import eager
from tests.layouts import MIXED_LAYOUTS, relaid, storage
from tests.residual.cases import HIDDEN, check, fused, tensors
from tests.support import DEVICE, assert_close, randn

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("nvb", [0, 1, 2, 8, 9, 17])  # past the 8 and 15 at which other kernels stop
def test_row_counts(nvb):
    check(tensors(nvb=nvb), nvb=nvb)


@pytest.mark.parametrize("hidden", [1, 1001, 7168, 40000])
def test_hidden_sizes(hidden):
    check(fused(2, hidden=hidden), nvb=2, write_prefix=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_dtypes(dtype):
    check(fused(dtype=dtype), nvb=2, write_prefix=True)


def test_weights_have_their_own_dtypes():
    case = tensors()
    check(case | {"score_weight": case["score_weight"].float(), "norm_weight": case["norm_weight"].half()}, nvb=2)


def test_without_the_output_norm():
    case = tensors()
    del case["norm_weight"]
    check(case, nvb=2)
    assert torch.equal(check(case, nvb=0), case["prefix"])


@pytest.mark.parametrize("epsilons", [{"eps": 2.0}, {"eps": 2.0, "norm_eps": 0.0}, {"norm_eps": 2.0}], ids=str)
def test_each_norm_has_its_eps(epsilons):
    check(tensors(), nvb=2, **epsilons)


@pytest.mark.parametrize("nvb", [0, 2])
def test_a_full_bank(nvb):
    case = tensors(nvb=nvb)
    check(case | {"bank": case["bank"][:, :nvb]}, nvb=nvb)


def test_no_tokens():
    check(fused(0), nvb=2, write_prefix=True)


def test_scores_beyond_the_range_of_exp():
    case = tensors(8)
    check(case | {"score_weight": case["score_weight"] * 200}, nvb=2)


def test_rows_of_zeros():
    case = tensors()
    case["prefix"][:2] = case["bank"][0, :2] = 0
    check(case, nvb=2)


def test_fp16_squares_do_not_overflow():
    case = fused(dtype=torch.float16)
    check(case | {"prefix": case["prefix"] * 4000}, nvb=2, write_prefix=True)


@pytest.mark.parametrize("extra", ["addend", "prefix_out", "write_prefix"])
def test_each_fusion_alone(extra):
    case = tensors() if extra == "write_prefix" else tensors() | {extra: randn(3, HIDDEN)}
    check(case, nvb=2, write_prefix=extra == "write_prefix")


def test_the_rounded_sum_is_what_is_mixed():
    case = fused()
    out = check(case, nvb=2, write_prefix=True)
    total = case["prefix"] + case["addend"]
    case["addend"].zero_()
    assert torch.equal(out, check(case | {"prefix": total}, nvb=2, write_prefix=True))


@pytest.mark.parametrize("hidden", [HIDDEN, 40000])
@pytest.mark.parametrize(("out", "prefix_out"), [("prefix", "addend"), ("addend", "prefix")])
def test_in_place(out, prefix_out, hidden):
    case = fused(2, hidden=hidden)
    check(case | {"prefix_out": case[prefix_out]}, out=case[out], nvb=2, write_prefix=True)


def test_in_place_without_an_addend_stores_the_old_prefix():
    case = tensors()
    check(case, out=case["prefix"], nvb=2, write_prefix=True)


def test_a_bank_that_is_only_read_may_alias_or_be_expanded():
    case = tensors()
    check(case | {"prefix": case["bank"][:, 0]}, nvb=2)
    check(case | {"bank": case["bank"][:1].expand(3, -1, -1)}, nvb=2)


def test_a_pass_through_the_layers():
    """The bank fills a row per block, and each read sees the rows written before it."""
    case, results = tensors(nvb=1), []
    for library in (plait, reference):
        bank, prefix, outs = case["bank"].clone(), case["prefix"], []
        for nvb in range(3):
            weights = case["score_weight"], case["norm_weight"]
            outs.append(library.attn_residual(prefix, bank, *weights, nvb=nvb, write_prefix=True))
            prefix = prefix.roll(1, 1)
        results.append(torch.stack(outs))
    assert_close(*results)


@given(tokens=st.integers(1, 6), nvb=st.sampled_from([0, 1, 8]), layouts=st.sampled_from(MIXED_LAYOUTS))
def test_random_shapes_and_strides(tokens, nvb, layouts):
    case = fused(tokens, nvb)
    names = ("prefix", "bank", "addend", "prefix_out")
    case |= {name: relaid(case[name], layout) for name, layout in zip(names, layouts, strict=True)}
    case |= {name: relaid(case[name], "every other") for name in ("score_weight", "norm_weight")}
    out = relaid(case["prefix"], layouts[1])
    check(case, out=out, nvb=nvb, write_prefix=True)
    for written in (out, case["prefix_out"], case["bank"]):  # the gaps still hold NaN
        assert storage(written).isfinite().sum() == written.isfinite().sum()


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
@given(tokens=st.integers(1, 20), nvb=st.integers(0, 20), hidden=st.integers(1, 70))
def test_random_shapes_over_many_small_blocks(backend, tokens, nvb, hidden):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(eager, "BLOCK_ELEMENTS", 500)
        check(fused(tokens, nvb, hidden, torch.float32), nvb=nvb, write_prefix=True)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "hopper"], indirect=True)
@pytest.mark.parametrize(("tokens", "rows", "hidden"), [(40000, 8, 7168), (70000, 4, HIDDEN)])
def test_size_limits(backend, tokens, rows, hidden):
    """A bank beyond 32-bit offsets, and more tokens than a second grid axis holds."""
    bank = torch.randn(tokens, rows, hidden, dtype=torch.bfloat16, device=DEVICE)
    prefix, case = torch.randn_like(bank[:, 0]), tensors(hidden=hidden)
    weights, sample = (case["score_weight"], case["norm_weight"]), [0, tokens // 2, tokens - 1]
    out = plait.attn_residual(prefix, bank, *weights, nvb=rows - 1, write_prefix=True)
    assert_close(out[sample], reference.attn_residual(prefix[sample], bank[sample], *weights, nvb=rows - 1))
    assert torch.equal(bank[:, -1], prefix)
