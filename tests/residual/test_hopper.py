"""What the Hopper kernel must take, and what is particular to it: blocks that stay, and rows in tiles."""

import pytest
import torch

import plait
from plait import reference
from plait.core.checks import Dims
from plait.core.op import record_choices
from plait.core.trial import why_differs
from plait.residual.checks import checked_call
from plait.residual.portable import mix as portable
from plait.residual.samples import mixes_like
from tests.layouts import relaid, same_bits
from tests.residual.cases import check, fused, tensors
from tests.support import ON_HOPPER, randn

on_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")


@pytest.fixture
def hopper():
    with plait.use_backend("hopper"):
        yield


def worst_token(actual, expected):
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()


@on_hopper
@pytest.mark.parametrize("hidden", [2048, 2304, 4096, 5120, 7168, 7184, 8192])
def test_hidden_sizes(hopper, hidden):
    check(fused(5, 5, hidden), nvb=5, write_prefix=True)


@on_hopper
@pytest.mark.parametrize("make", [tensors, fused])
@pytest.mark.parametrize("nvb", [0, 1, 2, 3, 4, 7, 8, 16])
def test_every_token_when_rings_cross_tokens(hopper, make, nvb):
    case = make(420, nvb, 7168)
    out = check(case, nvb=nvb, write_prefix=make is fused)
    assert worst_token(out, reference.attn_residual(**case, nvb=nvb)) < 3e-3


@on_hopper
def test_two_blocks_on_a_processor(hopper):
    case = fused(900, 3, 2304)
    assert worst_token(check(case, nvb=3), reference.attn_residual(**case, nvb=3)) < 3e-3


@on_hopper
def test_in_place_when_rings_cross_tokens(hopper):
    case = fused(420, 1, 7168)
    check(case | {"prefix_out": case["prefix"]}, out=case["addend"], nvb=1, write_prefix=True)


@on_hopper
def test_a_token_that_is_not_finite_spoils_no_other(hopper):
    case = fused(420, 3, 7168)
    expected = plait.attn_residual(**case, nvb=3)
    case["prefix"][:100] = torch.inf
    assert same_bits(plait.attn_residual(**case, nvb=3)[100:], expected[100:])


@on_hopper
@pytest.mark.parametrize("nvb", [1, 4, 8])
def test_bits_never_depend_on_the_batch(hopper, nvb):
    case = fused(4100, nvb, 7168)
    with plait.batch_invariant(False):
        expected = plait.attn_residual(**case, nvb=nvb)
        for tokens in (1, 2, 64, 131, 132, 133, 264, 265, 1000):
            last = {name: x[-tokens:] for name, x in case.items() if x.dim() > 1}
            assert same_bits(plait.attn_residual(**case | last, nvb=nvb), expected[-tokens:])


@on_hopper
def test_weights_and_results_take_any_strides(hopper):
    case = fused()
    case |= {name: relaid(case[name], "every other") for name in ("score_weight", "norm_weight", "prefix_out")}
    check(case, out=relaid(case["prefix"], "unaligned rows"), nvb=2)


@on_hopper
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tensors(dtype=torch.float32), "not torch.float32"),
        (lambda: tensors(hidden=2056), "not 2056"),
        (lambda: tensors(hidden=1024), "not 1024"),
        (lambda: tensors(hidden=8208), "not 8208"),
        (lambda: tensors() | {"addend": relaid(tensors()["prefix"], "unaligned rows")}, "contiguous rows"),
    ],
)
def test_other_calls_run_on_triton(monkeypatch, make, reason):
    monkeypatch.delenv("PLAIT_BACKEND", raising=False)
    with record_choices() as choices:
        check(make(), nvb=2)
    assert choices[0].backend == "triton"
    assert reason in choices[0].passed_over["hopper"]


@on_hopper
def test_it_passes_the_check_for_an_untested_triton(hopper, monkeypatch):
    monkeypatch.setattr("plait.core.op.untested_triton", lambda: "9.9")
    check(fused(), nvb=2, write_prefix=True)


@pytest.mark.parametrize("spoiled", ["out", "copies[0]", "scores"])
def test_the_check_sees_each_result(monkeypatch, spoiled):
    monkeypatch.setattr("plait.residual.samples._ELEMENTS", 8192)
    case = tensors()
    call = checked_call(Dims("test"), *case.values(), nvb=2, eps=1e-6)
    call = call._replace(copies=[torch.empty_like(call.out)], scores=randn(3, 3, dtype=torch.float32))
    (sample,) = mixes_like(call)

    def faulty(call):
        portable.launch(call)
        {"out": call.out, "copies[0]": call.copies[0], "scores": call.scores}[spoiled].neg_()

    writes = ("out", "copies", "scores")
    assert why_differs(sample, writes, portable.launch, portable.launch) is None
    assert f"{spoiled} differs" in why_differs(sample, writes, faulty, portable.launch)
